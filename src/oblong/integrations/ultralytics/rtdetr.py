"""RT-DETR on rectangles.

Its boxes are relative to the canvas, and Ultralytics stretches each image to the canvas. So a model that oblong trained
is validated and run on the canvas that is closest to the image's aspect ratio, or on its fixed size.
"""

from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
from torch import Tensor
from ultralytics.models import rtdetr

from oblong.array_types import Array
from oblong.geometry.sizing import Size, Sizes, Sizing
from oblong.integrations.ultralytics.dataset_adapter import BatchDict
from oblong.integrations.ultralytics.tasks import Task, ValidationLayout
from oblong.integrations.ultralytics.trainer_mixin import TrainerMixin
from oblong.integrations.ultralytics.validator_mixin import ValidatorMixin
from oblong.planning.plan import EvaluationPlan


class RTDETRTask(Task):
    model_family = "RT-DETR"
    fixed_size_fit = "stretch"
    has_short_run_defaults = False
    supports_crop = False  # its queries and position embeddings do not carry over to a larger input

    def build_validation_plan(self, sizes: Sizes, layout: ValidationLayout) -> EvaluationPlan:
        if isinstance(layout.size, int) and not layout.is_rectangular:
            layout = replace(layout, size=(layout.size, layout.size))
        sizing = Sizing(layout.size, layout.stride, fit="stretch")
        return EvaluationPlan(sizes, sizing, layout.batch_size, layout.world_size)

    def select_export_size(self, sizes: Sizes, size: int | Size, stride: int) -> Size:
        return _select_median_canvas(sizes, size, stride)


class RTDETRValidator(ValidatorMixin, rtdetr.RTDETRValidator):
    task_class = RTDETRTask

    @property
    def is_rectangular(self) -> bool:
        return self.args.rect and self.run is not None  # other weights were trained on stretched squares

    def preprocess(self, batch: BatchDict) -> BatchDict:
        self._canvas = list(batch["img"].shape[2:])
        return super().preprocess(batch)

    def postprocess(self, predictions: Any) -> list[dict[str, Tensor]]:
        with patch.object(self.args, "imgsz", self._canvas):  # Ultralytics scales the boxes by `imgsz`
            return super().postprocess(predictions)


class RTDETRPredictor(rtdetr.RTDETRPredictor):
    imgsz: Any
    model: Any

    def pre_transform(self, images: list[Array]) -> Any:
        canvas = self.imgsz
        if self.args.rect and isinstance(self.args.imgsz, int):
            canvas = list(
                _select_median_canvas(np.array([image.shape[:2] for image in images]), max(canvas), self.model.stride)
            )
        with patch.object(self, "imgsz", canvas):
            return super().pre_transform(images)


class RTDETRTrainer(TrainerMixin, rtdetr.train.RTDETRTrainer):
    task_class = RTDETRTask
    validator_class = RTDETRValidator
    predictor_class = RTDETRPredictor


def _select_median_canvas(sizes: Sizes, size: int | Size, stride: int) -> Size:
    """Return the canvas of the image with the median aspect ratio among the (N, 2) `sizes`."""
    height, width = sizes[np.argsort(sizes[:, 0] / sizes[:, 1])[len(sizes) // 2]].tolist()
    return Sizing(size, int(stride), fit="stretch").compute_sizes(height, width)[1]
