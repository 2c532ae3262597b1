"""The registered dataset formats."""

from oblong.datasets.formats.base import DatasetFormat
from oblong.datasets.formats.coco.reader import CocoFormat
from oblong.datasets.formats.csv_boxes import CsvFormat
from oblong.datasets.formats.labelme import LabelMeFormat
from oblong.datasets.formats.voc import VocFormat
from oblong.datasets.formats.yolo.reader import YoloConfigFormat, YoloFormat

FORMATS: tuple[DatasetFormat, ...] = (
    YoloConfigFormat(),
    CocoFormat(),
    VocFormat(),
    YoloFormat(),
    LabelMeFormat(),
    CsvFormat(),
)
"""In order of precedence, for a directory that has the same labels in several formats."""
