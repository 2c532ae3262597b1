"""oblong's own options for a trainer, and their stored form in a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, TypedDict

from oblong.augmentation.config import Augment
from oblong.augmentation.recipe import Recipe
from oblong.errors import OptionError
from oblong.geometry.sizing import Size, validate_size
from oblong.io.value_range import ValueRange, validate_value_range
from oblong.loading.memory_cache import CacheMode
from oblong.system import get_default_worker_count
from oblong.validation import validate_choice, validate_float, validate_int, validate_keys

_FORMAT_VERSION = 1
# Stored keys that were added after release 0.1.0. Each has the value that reproduces the behavior of 0.1.0, which is
# assumed for a checkpoint without the key.
_ADDED_OPTION_DEFAULTS: Mapping[str, object] = frozendict(
    crop=None,
    source_scale=1.0,
    has_oversized_objects=False,
    cuda_graphs=None,
    selected_canvases=None,
    data_rules="v1",
    dataset_summary=None,
    export_size=None,
    value_range=None,
)
_ADDED_RECIPE_DEFAULTS: Mapping[str, object] = frozendict()
# The trainer sets these.
_RUN_STATE_FIELDS = ("selected_canvases", "data_rules", "dataset_summary", "export_size", "has_oversized_objects")
_MAX_WHOLE_IMAGE_WORKERS = 4
_FILTER_OPTIONS = ("min_visible", "min_side", "max_aspect")


class PixelOptions(TypedDict):
    """The keywords of `Loader` that all loaders of a run share."""

    value_range: ValueRange | None
    validate_pixels: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainerOptions:
    """The keywords of `with_options`.

    Attributes:
        size: The long side in pixels, which overrides `imgsz`, or a fixed (height, width).
        crop: The side or the (height, width) of the training canvas, which is then cut from the resized images.
        source_scale: With `crop` and without `size`, the factor on each image's own size.
        max_shapes: The maximum number of canvases. None selects it from the run's length and the device.
        cuda_graphs: Whether training steps are replayed from CUDA graphs. None is oblong's default, which is off.
        recipe: Selects the mosaic's tiles. None uses Ultralytics' mosaic.
        val, images, holdout: See `open_splits`.
        min_visible, min_side, max_aspect: The thresholds for dropping a clipped or thin box; see `Augment`.
        value_range: As in `Loader`. `val` and `predict` apply it too.
        cache, workers: As in `Loader`. They are also taken from Ultralytics' settings, if the user passed them there.
        selected_canvases: What `max_shapes=None` resolved to, as (imgsz, max_shapes, mosaic_canvas). The trainer sets
            it, so that a resumed run has the same batches on any device.
        data_rules: Which rules select and augment the images: those of this release ("v2"), of oblong 0.1.0 ("v1") or
            of a run that Ultralytics' own trainer started ("stock"). A resumed run keeps its rules.
        dataset_summary: The result of `summarize_splits`, which the trainer sets and a resumed run compares.
        export_size: The (height, width) to export the model at, or None for `imgsz`. The trainer sets it.
        has_oversized_objects: Whether a class is often much larger than `crop`. The trainer sets it.
    """

    size: int | Size | None = None
    crop: int | Size | None = None
    source_scale: float = 1.0
    max_shapes: int | None = None
    cuda_graphs: bool | None = None
    recipe: Recipe | None = field(default_factory=Recipe)
    val: str | None = None
    images: str | None = None
    holdout: float = 0.1
    min_visible: float | None = None
    min_side: float | None = None
    max_aspect: float | None = None
    value_range: ValueRange | None = None
    cache: CacheMode = True
    workers: int | None = None
    selected_canvases: tuple[int, int, Size | None] | None = None
    data_rules: Literal["v1", "v2", "stock"] = "v2"
    dataset_summary: dict[str, object] | None = None
    export_size: Size | None = None
    has_oversized_objects: bool = False

    def __post_init__(self) -> None:
        # Convert to built-in types, since a checkpoint must load without oblong.
        values: dict[str, object] = {
            "max_shapes": None if self.max_shapes is None else validate_int("max_shapes", self.max_shapes),
            "holdout": validate_float("holdout", self.holdout, 0, 1),
            "value_range": validate_value_range(self.value_range),
            "size": None if self.size is None else validate_size(self.size),
            "crop": None if self.crop is None else validate_size(self.crop, "crop"),
            "source_scale": validate_float("source_scale", self.source_scale, 0.01, 16),
            **{name: str(Path(path).absolute()) for name in ("val", "images") if (path := getattr(self, name))},
            **{name: validate_float(name, value) for name, value in self._get_filter_options().items()},
        }
        for name, value in values.items():
            object.__setattr__(self, name, value)
        if not isinstance(self.cuda_graphs, bool | None):
            raise OptionError(f"cuda_graphs must be True, False or None, not {self.cuda_graphs!r}.")
        if not isinstance(self.recipe, Recipe | None):
            raise OptionError(f"recipe must be oblong.Recipe(...) or None, not {self.recipe!r}.")

    def merge(self, changes: Mapping[str, Any]) -> TrainerOptions:
        """Return a copy with `changes` applied. Their names and values are validated."""
        for name in changes.keys() - _RUN_STATE_FIELDS:
            validate_choice("An option of oblong's trainers", name, list_option_names())
        return replace(self, **changes)

    def to_stored(self) -> dict[str, Any]:
        """Return the options under their stored keys. The keys are a file format, so never rename one."""
        return {
            "version": _FORMAT_VERSION,
            "size": self.size,
            "crop": self.crop,
            "source_scale": self.source_scale,
            "max_shapes": self.max_shapes,
            "cuda_graphs": self.cuda_graphs,
            "selected_canvases": self.selected_canvases,
            "recipe": self.recipe and self.recipe.to_stored(),
            "val": self.val,
            "images": self.images,
            "holdout": self.holdout,
            "min_visible": self.min_visible,
            "min_side": self.min_side,
            "max_aspect": self.max_aspect,
            "value_range": self.value_range,
            "cache": self.cache,
            "workers": self.workers,
            "data_rules": self.data_rules,
            "dataset_summary": self.dataset_summary,
            "export_size": self.export_size,
            "has_oversized_objects": self.has_oversized_objects,
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> TrainerOptions:
        """Return the options that `to_stored` of this or an earlier release wrote."""
        values: dict[str, Any] = {**_ADDED_OPTION_DEFAULTS, **stored}
        if values.get("version", _FORMAT_VERSION) != _FORMAT_VERSION:
            raise OptionError(f"The checkpoint's oblong_options have version={values['version']}. Upgrade oblong.")
        validate_keys("the checkpoint's oblong_options", values, cls().to_stored().keys())
        del values["version"]
        if values["recipe"] is not None:
            recipe: dict[str, Any] = {**_ADDED_RECIPE_DEFAULTS, **values["recipe"]}
            validate_keys("the checkpoint's recipe", recipe, Recipe().to_stored().keys())
            values["recipe"] = Recipe(**recipe)
        return cls(**values)

    @property
    def crop_side(self) -> int:
        """The long side of `crop`, or 0."""
        return max(self.crop) if isinstance(self.crop, tuple) else self.crop or 0

    @property
    def inference_scale(self) -> float | None:
        """`source_scale` if it determines the size of the images, and otherwise None."""
        return self.source_scale if self.crop and self.size is None else None

    @property
    def validation_workers(self) -> int | None:
        """`workers` for validation. With `crop`, each thread holds a whole large image, so the default is lower."""
        is_limited = self.crop and self.workers is None
        return min(get_default_worker_count(), _MAX_WHOLE_IMAGE_WORKERS) if is_limited else self.workers

    @property
    def rules_version(self) -> int:
        """The `holdout_version` of `open_splits` and the `augmentation_version` of `Loader`."""
        return 1 if self.data_rules == "v1" else 2

    @property
    def pixel_options(self) -> PixelOptions:
        """A run of oblong 0.1.0 continues with the images that it started with, so they are not validated."""
        return PixelOptions(value_range=self.value_range, validate_pixels=self.data_rules != "v1")

    def build_augment(self, args: SimpleNamespace) -> Augment:
        """Return the augmentation that the Ultralytics settings `args` and these options describe."""
        names = [option.name for option in fields(Augment) if option.name not in _FILTER_OPTIONS]
        return Augment(**{name: getattr(args, name) for name in names}, **self._get_filter_options())

    def _get_filter_options(self) -> dict[str, Any]:
        return {name: value for name in _FILTER_OPTIONS if (value := getattr(self, name)) is not None}


def list_option_names() -> list[str]:
    """Return the fields of `TrainerOptions` that a user sets."""
    return [option.name for option in fields(TrainerOptions) if option.name not in _RUN_STATE_FIELDS]
