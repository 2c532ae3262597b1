"""Prediction at the scale of crop training, on the whole image or with Ultralytics' tiles."""

from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

from ultralytics.data.loaders import LoadImagesAndVideos, LoadPilAndNumpy

from oblong.array_types import Array
from oblong.geometry.sizing import Size, Sizing, SourceSizing
from oblong.integrations.ultralytics.checkpoints import load_options
from oblong.integrations.ultralytics.crops.tile_selection import TileSelector

if TYPE_CHECKING:
    _Predictor = Any
else:
    _Predictor = object


@cache
def create_crop_predictor(predictor_class: type, source_scale: float | None) -> type:
    """Return a subclass of `predictor_class` that resizes images by `source_scale` or, if it is None, to `imgsz`."""
    return type(predictor_class.__name__, (_CropPredictorMixin, predictor_class), {"source_scale": source_scale})


class _CropPredictorMixin(_Predictor):
    source_scale: ClassVar[float | None]
    imgsz: Any
    dataset: Any

    def setup_source(self, source: object, *args: Any, **kwargs: Any) -> None:
        super().setup_source(source, *args, **kwargs)
        # Each image has its own size, and the memory estimate is for one image.
        if isinstance(self.dataset, LoadPilAndNumpy):
            self.dataset = _SingleArrayLoader(self.dataset)
        elif isinstance(self.dataset, LoadImagesAndVideos):
            self.dataset.bs = 1
        options, stride = load_options(self.model.model), int(self.model.stride)
        assert options is not None
        self._tile_selector = TileSelector.from_model(self.model, options, self.args.task, self.args.max_det)
        self._sizing = (
            Sizing(tuple(self.imgsz), stride)
            if self.source_scale is None
            else SourceSizing(stride=stride, factor=self.source_scale, is_aligned=True)
        )

    def run_callbacks(self, event: str) -> None:
        if event == "on_predict_batch_start" and not self.source_type.tensor:
            self._select_input_size(max((image.shape[:2] for image in self.batch[1]), key=max))
        super().run_callbacks(event)

    def pre_transform(self, images: list[Array]) -> Any:
        """Ultralytics does not prefetch for a subclass with this method, which would use the previous `imgsz`."""
        return super().pre_transform(images)

    def _select_input_size(self, source_size: Size) -> None:
        resized_size, canvas = self._sizing.compute_sizes(*source_size)
        tile = self._tile_selector.select_tile(resized_size)
        self.imgsz = [tile, tile] if tile else list(canvas)
        self.args.tile = round(tile * max(source_size) / max(resized_size)) if tile else False


class _SingleArrayLoader(LoadPilAndNumpy):
    """Yields one image at a time. Ultralytics 8.4.190 ignores `bs` for images in memory."""

    count: int

    def __init__(self, loader: LoadPilAndNumpy) -> None:
        vars(self).update(vars(loader), bs=1)

    def __next__(self) -> tuple[list[str], list[Array], list[str]]:
        if (index := self.count) >= len(self.im0):
            raise StopIteration
        self.count = self.frame = index + 1
        return [self.paths[index]], [self.im0[index]], [""]
