"""oblong's trainer for each Ultralytics model class."""

from collections.abc import Mapping

from ultralytics.engine.model import Model
from ultralytics.nn import tasks

from oblong.errors import OptionError
from oblong.integrations.ultralytics.rtdetr import RTDETRTrainer
from oblong.integrations.ultralytics.semantic import SemanticSegmentationTrainer
from oblong.integrations.ultralytics.trainer_mixin import TrainerMixin
from oblong.integrations.ultralytics.trainers import DetectionTrainer, OBBTrainer, PoseTrainer, SegmentationTrainer

TRAINERS: Mapping[type, type[TrainerMixin]] = frozendict(
    {
        tasks.DetectionModel: DetectionTrainer,
        tasks.SegmentationModel: SegmentationTrainer,
        tasks.PoseModel: PoseTrainer,
        tasks.OBBModel: OBBTrainer,
        tasks.SemanticSegmentationModel: SemanticSegmentationTrainer,
        tasks.RTDETRDetectionModel: RTDETRTrainer,
    }
)


def get_model_class(model: Model) -> type:
    """Return the network class of `model`, which is an instance of a class such as `ultralytics.YOLO`."""
    return model.task_map[model.task]["model"]


def get_trainer_class(model: Model) -> type[TrainerMixin]:
    """Return oblong's trainer for `model`, or raise an error if it has none."""
    if (model_class := get_model_class(model)) not in TRAINERS:
        raise OptionError(f"oblong has no trainer for {model_class.__name__}. Train this model with Ultralytics.")
    return TRAINERS[model_class]
