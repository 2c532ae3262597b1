"""The position of a run in its plan, and the state from which it resumes."""

import hashlib
import json
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from oblong.array_types import Array
from oblong.errors import OptionError
from oblong.validation import validate_int, validate_keys

STATE_VERSION = 1
# Keys of "identity" that were added after release 0.1.0, such as "augment.cutmix". Each has the JSON value that
# reproduces the behavior of 0.1.0, which is assumed for a state without the key.
_ADDED_KEY_DEFAULTS: Mapping[str, object] = frozendict(
    {
        "mosaic_canvas": None,
        "crop": None,
        "reduce_jpeg": None,
        "augmentation_version": 1,
        "flip_classes": None,
        "value_range": None,
        "image contents": None,
        "augment.cutmix": 0.0,
        "augment.copy_paste": 0.0,
        "augment.copy_paste_mode": "flip",
    }
)


@dataclass(slots=True)
class EpochPosition:
    """The current `epoch`, and the number of its steps that have been delivered."""

    step_count: int
    epoch: int = 0
    step: int = 0
    # Whether the next iteration starts at `epoch` and `step`, instead of at the following epoch.
    _is_position_pending: bool = True
    _is_restored: bool = False

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next iteration. A restored step is kept if `epoch` is the restored epoch."""
        if not (self._is_restored and epoch == self.epoch):
            self.step = 0
        self.epoch, self._is_position_pending = validate_int("epoch", epoch, 0), True

    def get_next_position(self) -> tuple[int, int]:
        """Return the (epoch, step) at which the next iteration starts."""
        return (self.epoch, self.step) if self._is_position_pending else (self.epoch + 1, 0)

    def track_steps[Item](self, items: Iterable[Item], epoch: int, start: int) -> Generator[Item]:
        """Yield `items`, which are the steps of `epoch` from `start`, and count each as delivered."""
        self._begin(epoch, start)
        for step, item in enumerate(items, start + 1):
            self.epoch, self.step = epoch, step
            yield item
        self.epoch, self.step, self._is_position_pending = epoch + 1, 0, True

    def _begin(self, epoch: int, start: int) -> None:
        self.epoch, self.step = validate_int("epoch", epoch, 0), validate_int("start", start, 0, self.step_count)
        self._is_position_pending = self._is_restored = False

    def restore(self, state: Mapping[str, Any], fingerprint: Mapping[str, object]) -> None:
        """Take the position from `state`, or raise `OptionError` if its version or `fingerprint` differs."""
        keys = {"version", "epoch", "step", "identity"}
        if not isinstance(state, Mapping) or not keys <= state.keys() or not isinstance(state["identity"], Mapping):
            raise OptionError(
                "The argument is not a state from oblong's state_dict(). Pass the complete dictionary unchanged."
            )
        if state["version"] != STATE_VERSION:
            raise OptionError(
                f"The state has version {state['version']!r}, which this release cannot read. Upgrade oblong."
            )
        validate_keys("the state", state, keys)
        stored = {key: value for key, value in _ADDED_KEY_DEFAULTS.items() if key in fingerprint} | dict(
            state["identity"]
        )
        if mismatches := format_mismatches(stored, fingerprint, "in the state", "here"):
            if stored.get("labels") != fingerprint.get("labels"):
                mismatches += (
                    ". The labels changed: the annotation files were edited, or the oblong release that saved the "
                    "state read them differently (see the changelog)"
                )
            raise OptionError(
                f"The state is from another dataset or other options: {mismatches}. Use the same, or start a new run."
            )
        validate_keys("the state's identity", stored, fingerprint.keys())
        self._begin(state["epoch"], state["step"])
        # After an epoch's last batch the next pass is the next epoch, unless `set_epoch` asks for this one.
        self._is_position_pending, self._is_restored = self.step < self.step_count, True


class Resumable:
    """The base of loaders and samplers: each iteration is the next epoch, and a saved state resumes at its step."""

    _progress: EpochPosition

    @property
    def fingerprint(self) -> dict[str, Any]:
        """Everything that determines the batches, except the rank and the epoch."""
        raise NotImplementedError

    def epoch(self, epoch: int, start: int = 0) -> Generator[Any]:
        """Return the batches of `epoch`, from the step `start`."""
        raise NotImplementedError

    def __len__(self) -> int:
        return self._progress.step_count

    def __iter__(self) -> Iterator[Any]:
        # A generator, since Lightning makes its first iterator before it calls `set_epoch`.
        yield from self.epoch(*self.position)

    @property
    def position(self) -> tuple[int, int]:
        """The epoch and step at which the next `for batch in loader` starts."""
        return self._progress.get_next_position()

    @property
    def is_at_last_batch(self) -> bool:
        """Whether the most recently delivered batch is the last of its epoch."""
        return self._progress.step == len(self)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next `for batch in loader`."""
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position and the fingerprint as JSON values, which are equal on all ranks."""
        return {
            "version": STATE_VERSION,
            "epoch": self._progress.epoch,
            "step": self._progress.step,
            "identity": dict(self.fingerprint),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for batch in loader` resume at the position in `state`, from `state_dict`."""
        self._progress.restore(state, self.fingerprint)


def build_fingerprint(**settings: object) -> dict[str, object]:
    """Return `settings` as a flat dictionary of JSON values, with a digest in place of each array."""
    flattened: dict[str, object] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flattened |= {name: True} | {f"{name}.{key}": item for key, item in value.items()}
        else:
            flattened[name] = compute_digest(value) if isinstance(value, np.ndarray) else value
    return dict(json.loads(json.dumps(flattened, default=np.generic.item)))


def compute_digest(*buffers: Array | bytes) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `buffers`."""
    hasher = hashlib.sha256()
    for buffer in buffers:
        hasher.update(np.ascontiguousarray(buffer).data if isinstance(buffer, np.ndarray) else buffer)
    return hasher.hexdigest()[:16]


def format_mismatches(
    first: Mapping[str, object], second: Mapping[str, object], first_label: str, second_label: str
) -> str:
    """Describe each key whose values differ in two fingerprints. A key that only one has is ignored."""
    return "; ".join(
        f"{name} is {value!r} {first_label} and {second[name]!r} {second_label}"
        for name, value in first.items()
        if second.get(name, value) != value
    )
