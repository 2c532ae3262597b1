"""oblong's options in a checkpoint, and checkpoint writes that a killed process cannot truncate."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from ultralytics.utils.torch_utils import strip_optimizer

from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.io.files import write_atomic

_OPTIONS_ATTRIBUTE = "oblong_options"  # a plain dictionary, so that the checkpoint loads without oblong


class DeferredPath(Path):
    """A path whose `write_bytes` only keeps the content, so that the caller controls how and when it is written."""

    _content: bytes | None = None

    def write_bytes(self, data: bytes) -> int:  # type: ignore[override]
        self._content = data
        return len(data)

    def flush(self) -> None:
        """Replace the file atomically, if `write_bytes` was called."""
        if self._content is not None:
            write_atomic(Path(self), self._content)


def store_options(model: nn.Module, options: TrainerOptions) -> None:
    """Attach `options` to `model`. Of a distillation model, the final checkpoint keeps only the student."""
    setattr(get_student(model), _OPTIONS_ATTRIBUTE, options.to_stored())


def load_options(model: object) -> TrainerOptions | None:
    """Return the options of the run that trained `model`, or None if oblong did not train it."""
    stored = getattr(model, _OPTIONS_ATTRIBUTE, None) or getattr(get_student(model), _OPTIONS_ATTRIBUTE, None)
    return TrainerOptions.from_stored(stored) if stored else None


def describe_model_inputs(model: Any) -> dict[str, Any]:
    """Return the entries of a data.yaml that the layers of `model` depend on."""
    model = get_student(model)
    entries = {"names": model.names, "channels": model.yaml.get("channels", 3)}
    return entries | ({"kpt_shape": list(model.kpt_shape)} if hasattr(model, "kpt_shape") else {})


def get_student[Model](model: Model) -> Model:
    """Return the student of a distillation `model`, and any other `model` itself."""
    return getattr(model, "student_model", model)


def strip_optimizer_atomically(path: Path, updates: Mapping[str, object] | None = None) -> dict[str, object]:
    """Call Ultralytics' `strip_optimizer` on the checkpoint `path` without overwriting it in place."""
    partial_path = path.with_name(f".{path.name}.partial")
    checkpoint = strip_optimizer(path, str(partial_path), dict(updates or {}))
    if checkpoint:
        partial_path.replace(path)
    return checkpoint
