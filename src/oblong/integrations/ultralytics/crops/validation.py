"""Validation of a model from crop training: on whole images, or on tiles that Ultralytics merges."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import batched
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only
from ultralytics.data import utils as data_utils
from ultralytics.engine.results import Masks
from ultralytics.utils import ops

from oblong.geometry.sizing import Sizing
from oblong.integrations.ultralytics.acceleration.hooks import TrainerHooks
from oblong.integrations.ultralytics.crops.tile_selection import TileSelector
from oblong.integrations.ultralytics.dataset_adapter import BatchDict
from oblong.integrations.ultralytics.tasks import PADDING_VALUE

type _Prediction = dict[str, Any]

# Ultralytics 8.4.190 lacks the functions for tiles, so they are not type-checked.
_DATA_UTILS: Any = data_utils
_OPS: Any = ops
_CANDIDATES_PER_DETECTION = 16
_MAX_BATCH_PIXELS = 1 << 20  # of a batch of tiles


class _MergedPredictions(list[Any]):
    """The postprocessed prediction of each image of a batch."""


class CropValidatorMixin(TrainerHooks):
    """Put this before an Ultralytics validator. It has no effect unless `options.crop` is set."""

    def __call__(self, trainer: object = None, model: object = None) -> dict[str, float]:
        with ExitStack() as self._model_patches:
            return super().__call__(trainer, model)

    def init_metrics(self, model: Any) -> None:
        super().init_metrics(model)
        if self.options.crop:
            self._model_stride = int(torch.as_tensor(model.stride).max())
            selector = TileSelector.from_model(model, self.options, self.args.task, self.args.max_det)
            methods: dict[str, Any] = {"forward": partial(self._predict_batch, model.forward, selector)}
            if self.training:  # on a whole image, the loss needs memory for each pair of an object and an anchor
                methods["loss"] = partial(self._compute_crop_loss, model.loss)
            self._model_patches.enter_context(patch.multiple(model, **methods))

    def postprocess(self, predictions: Any) -> Any:
        if not isinstance(predictions, _MergedPredictions):
            is_nms = self.options.crop and self.args.task != "semantic" and not self.end2end
            return self._postprocess_best_candidates(predictions) if is_nms else super().postprocess(predictions)
        return torch.stack(predictions) if self.args.task == "semantic" else predictions

    def _postprocess_best_candidates(self, predictions: Any) -> Any:
        """Return the result of `postprocess`, from fewer candidates if those already give `max_det` detections.

        NMS takes quadratic time, and early in training most anchors of a large image exceed `conf`. A candidate is
        never suppressed by one with a lower score, so the result is the same.
        """
        scores = tree_leaves(predictions)[0][:, 4 : 4 + self.nc].flatten(1)
        if (count := _CANDIDATES_PER_DETECTION * self.args.max_det) < scores.shape[1]:
            threshold = float(scores.topk(count).values[:, -1].min())
            if threshold > self.args.conf:
                with patch.object(self.args, "conf", threshold):  # older releases modify the predictions
                    results = super().postprocess(tree_map_only(Tensor, Tensor.clone, predictions))
                if all(len(result["cls"]) >= self.args.max_det for result in results):
                    return results
        return super().postprocess(predictions)

    def _compute_crop_loss(self, compute_loss: Callable[[BatchDict], object], batch: BatchDict, _: object) -> object:
        with patch.dict(vars(self)):  # `preprocess` may store the batch's shape
            return compute_loss(self.preprocess(batch["crops"]))

    def _predict_batch(self, forward: Callable[..., Any], selector: TileSelector, images: Tensor, **kwargs: Any) -> Any:
        if not (tile := selector.select_tile((images.shape[2], images.shape[3]))):
            return forward(images, **kwargs)
        return _MergedPredictions(
            self._predict_tiles(partial(forward, **kwargs), image[None], tile) for image in images
        )

    def _predict_tiles(self, forward: Callable[[Tensor], Any], image: Tensor, tile: int) -> Any:
        """Return the merged prediction for a (1, C, H, W) `image`, in the form of `postprocess`."""
        size, is_semantic = (image.shape[2], image.shape[3]), self.args.task == "semantic"
        windows, predictions = _DATA_UTILS.tile_windows(size, tile, self.args.tile_overlap), []
        for group in batched(windows, max(_MAX_BATCH_PIXELS // tile**2, 1), strict=False):
            tiles = torch.cat([image[..., top:bottom, left:right] for left, top, right, bottom in group])
            with patch.dict(vars(self), _semantic_target_shape=tuple(tiles.shape[2:])):
                results = self.postprocess(forward(tiles))
            predictions += [{"semantic_mask": result} if is_semantic else result for result in results]
        if not is_semantic:
            mask_gain = predictions[0]["masks"].shape[2] / windows[0][2] if "masks" in predictions[0] else 0
            predictions.append(self._predict_overview(forward, image, tile, mask_gain))
            windows.append((0, 0, size[1], size[0]))
        args = self.args
        merged = _OPS.merge_tiles(
            predictions, windows, size, args.iou, args.single_cls or args.agnostic_nms, args.max_det
        )
        if "masks" in merged:
            merged["masks"] = Masks(merged["masks"], size).data
        return merged["semantic_mask"] if is_semantic else merged

    def _predict_overview(
        self, forward: Callable[[Tensor], Any], image: Tensor, tile: int, mask_gain: float
    ) -> _Prediction:
        """Predict on `image` shrunk to the side `tile`. The result is in its pixels, times `mask_gain` for masks."""
        (height, width), canvas = Sizing(tile, self._model_stride).compute_sizes(*image.shape[2:])
        overview = functional.interpolate(image, (height, width), mode="bilinear")
        overview = functional.pad(overview, (0, canvas[1] - width, 0, canvas[0] - height), value=PADDING_VALUE)
        [prediction] = self.postprocess(forward(overview))
        gain = max(image.shape[2:]) / tile
        prediction["bboxes"][:, :4] *= gain
        if "keypoints" in prediction:
            prediction["keypoints"][..., :2] *= gain
        if mask_gain:
            masks = prediction["masks"][:, None, : round(height * mask_gain), : round(width * mask_gain)]
            mask_size = [round(side * mask_gain) for side in image.shape[2:]]
            prediction["masks"] = functional.interpolate(masks.byte(), mask_size, mode="nearest-exact")[:, 0]
        return prediction
