"""The trainers and validators of the YOLO box tasks."""

from torch.nn import functional
from ultralytics.models import yolo

from oblong.integrations.ultralytics.dataset_adapter import BatchDict
from oblong.integrations.ultralytics.tasks import PADDING_VALUE, OBBTask, PoseTask, SegmentationTask, Task
from oblong.integrations.ultralytics.trainer_mixin import TrainerMixin
from oblong.integrations.ultralytics.validator_mixin import ValidatorMixin


class DetectionValidator(ValidatorMixin, yolo.detect.DetectionValidator):
    task_class = Task


class DetectionTrainer(TrainerMixin, yolo.detect.DetectionTrainer):
    task_class = Task
    validator_class = DetectionValidator


class SegmentationValidator(ValidatorMixin, yolo.segment.SegmentationValidator):
    task_class = SegmentationTask


class SegmentationTrainer(TrainerMixin, yolo.segment.SegmentationTrainer):
    task_class = SegmentationTask
    validator_class = SegmentationValidator


class PoseValidator(ValidatorMixin, yolo.pose.PoseValidator):
    task_class = PoseTask


class PoseTrainer(TrainerMixin, yolo.pose.PoseTrainer):
    task_class = PoseTask
    validator_class = PoseValidator


class OBBValidator(ValidatorMixin, yolo.obb.OBBValidator):
    task_class = OBBTask


class OBBTrainer(TrainerMixin, yolo.obb.OBBTrainer):
    task_class = OBBTask
    validator_class = OBBValidator

    def preprocess_batch(self, batch: BatchDict) -> BatchDict:
        """Replace the stretch of `multi_scale` with padding.

        Ultralytics rounds each side of the scaled canvas up to the stride, and a stretched oriented box is no longer
        the rectangle that its label describes.
        """
        height, width = batch["img"].shape[2:]
        batch = super().preprocess_batch(batch)
        new_height, new_width = batch["img"].shape[2:]
        factor = min(new_height / height, new_width / width)
        resized_height, resized_width = round(height * factor), round(width * factor)
        if (resized_height, resized_width) != (new_height, new_width):
            images = functional.interpolate(batch["img"], (resized_height, resized_width), mode="bilinear")
            padding = (0, new_width - resized_width, 0, new_height - resized_height)
            batch["img"] = functional.pad(images, padding, value=PADDING_VALUE)
            batch["bboxes"][:, 0:4:2] *= resized_width / new_width
            batch["bboxes"][:, 1:4:2] *= resized_height / new_height
        return batch
