"""Ultralytics with oblong's data pipeline: `from oblong.integrations.ultralytics import YOLO`."""

from oblong.integrations import require_extra

require_extra("ultralytics", "ultralytics")

# ruff: noqa: E402
from oblong.integrations.ultralytics.models import RTDETR, YOLO, YOLOE, YOLOWorld
from oblong.integrations.ultralytics.rtdetr import RTDETRTrainer
from oblong.integrations.ultralytics.semantic import SemanticSegmentationTrainer
from oblong.integrations.ultralytics.trainers import DetectionTrainer, OBBTrainer, PoseTrainer, SegmentationTrainer

__all__ = [
    "RTDETR",
    "YOLO",
    "YOLOE",
    "DetectionTrainer",
    "OBBTrainer",
    "PoseTrainer",
    "RTDETRTrainer",
    "SegmentationTrainer",
    "SemanticSegmentationTrainer",
    "YOLOWorld",
]
