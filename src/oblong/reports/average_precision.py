"""COCO box mAP of predictions on a dataset, computed by pycocotools."""

import io
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout

import numpy as np
from numpy.typing import ArrayLike
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from oblong.array_types import Array
from oblong.datasets import Dataset
from oblong.errors import OptionError
from oblong.validation import validate_int

type _Annotation = dict[str, object]


def compute_map(
    dataset: Dataset, predictions: Iterable[tuple[int, Mapping[str, ArrayLike]]], max_detections: int = 100
) -> dict[str, float]:
    """Return the box "mAP50-95", "mAP50" and "mAP75", from 0 to 1, by COCO's rules. Crowds are ignore regions.

    Args:
        dataset: The ground truth. An image that has no entry in `predictions` counts as one without detections.
        predictions: Pairs of an index into `dataset` and that image's detections, as `to_source` returns them: (N, 4)
            `boxes` as x1, y1, x2, y2 in source pixels, (N,) `scores` and (N,) class ids as `labels`.
        max_detections: The number of highest-scoring detections that count, for each image and class.
    """
    objects = dataset.labels.values
    if objects.crowd.all():
        raise OptionError("dataset has no objects, so its mAP is undefined. Pass a split with labels.")
    truth = _build_annotations(dataset.labels.row_indices, objects.boxes, objects.classes, "iscrowd", objects.crowd)
    detections, seen_indices = [], set()
    for index, prediction in predictions:
        index = validate_int("An image index in predictions", index, 0, len(dataset) - 1)
        if index in seen_indices:
            raise OptionError(f"predictions has the image index {index} twice. Predict with Loader.for_evaluation.")
        seen_indices.add(index)
        boxes, labels, scores = (np.asarray(prediction[key]) for key in ("boxes", "labels", "scores"))
        detections += _build_annotations(np.full(len(scores), index), boxes.reshape(-1, 4), labels, "score", scores)

    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        evaluator = COCOeval(_build_index(dataset, truth), _build_index(dataset, detections), "bbox")
        evaluator.params.maxDets = [validate_int("max_detections", max_detections)]
        evaluator.params.areaRng = evaluator.params.areaRng[:1]  # all sizes
        evaluator.evaluate()
        evaluator.accumulate()
    # (IoU threshold, recall, class, 1, 1), with -1 for a class that has no object
    by_threshold = [precision[precision >= 0].mean().item() for precision in evaluator.eval["precision"]]
    return {"mAP50-95": float(np.mean(by_threshold)), "mAP50": by_threshold[0], "mAP75": by_threshold[5]}


def _build_annotations(
    image_indices: Array, boxes: Array, class_ids: Array, extra_key: str, extra_values: Array
) -> list[_Annotation]:
    rows = zip(image_indices.tolist(), boxes.tolist(), class_ids.tolist(), extra_values.tolist(), strict=True)
    return [
        {"image_id": index, "category_id": class_id, "bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
        | {extra_key: extra_value}
        for index, (x1, y1, x2, y2), class_id, extra_value in rows
    ]


def _build_index(dataset: Dataset, annotations: list[_Annotation]) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(len(dataset))],
        "categories": [{"id": class_id} for class_id in range(len(dataset.names))],
        # Ids start at 1, because pycocotools uses 0 for "not matched".
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco
