"""One scorer for both sides: stock Ultralytics predicts on whole images, and pycocotools compares with the labels."""

import contextlib
import io

import cv2
import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from ultralytics import YOLO

from benchmarks.accuracy.data import read_label_rows

IOU_TYPES = {"detect": "bbox", "segment": "segm", "obb": "segm", "pose": "keypoints"}
MAX_DETECTIONS = 300
RECALL_LEVELS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_PERSON_AREA_FRACTION = 0.53  # of its box, for the keypoint similarity


def score_weights(weights, split_directory, size, device):
    """Return the mAP50-95 of all objects, and of the third with the smallest and the largest boxes.

    A `size` of None predicts at each image's own resolution.
    """
    model, images, labels, detections = YOLO(weights), [], [], []
    for path in sorted((split_directory / "images").iterdir()):
        image, image_id = cv2.imread(str(path)), len(images)
        height, width = image.shape[:2]
        images.append({"id": image_id, "height": height, "width": width})
        rows = read_label_rows(split_directory / "labels" / f"{path.stem}.txt")
        labels += [convert_label(row, model.task, height, width) | {"image_id": image_id} for row in rows]
        settings = {"imgsz": size or -(-max(height, width) // 32) * 32, "max_det": MAX_DETECTIONS, "device": device}
        [result] = model.predict(image, conf=0.001, retina_masks=True, verbose=False, **settings)
        detections += [record | {"image_id": image_id} for record in iter_detections(result.cpu(), model.task)]
    lower_area, upper_area = np.quantile([label["box_area"] for label in labels], [1 / 3, 2 / 3])
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(
            *(build_index(images, records) for records in (labels, detections)), IOU_TYPES[model.task]
        )
        gain = _PERSON_AREA_FRACTION if model.task == "pose" else 1
        evaluation.params.areaRng = [[0, np.inf], [0, lower_area * gain], [upper_area * gain, np.inf]]
        evaluation.params.maxDets, evaluation.params.catIds = [MAX_DETECTIONS], list(model.names)
        evaluation.evaluate()
        evaluation.accumulate()
    precisions = np.ma.masked_less(evaluation.eval["precision"], 0).mean((0, 1)).mean(0).ravel()
    metrics = dict(zip(("map", "small", "large"), precisions.round(4).tolist(), strict=True))
    background_ids = {image["id"] for image in images} - {label["image_id"] for label in labels}
    if size is None and background_ids:
        false_scores = np.array([record["score"] for record in detections if record["image_id"] in background_ids])
        metrics["false_positives"] = count_false_positives(evaluation, len(labels), false_scores)
    return metrics


def build_index(images, records):
    index = COCO()
    gains = (_PERSON_AREA_FRACTION if "keypoints" in record else 1 for record in records)
    annotations = [
        record | {"id": number, "iscrowd": 0, "area": record["box_area"] * gain}
        for number, (record, gain) in enumerate(zip(records, gains, strict=True), 1)
    ]
    index.dataset = {"images": images, "annotations": annotations, "categories": []}
    index.createIndex()
    return index


def convert_label(row, task, height, width):
    if task in ("segment", "obb"):
        points = np.reshape(row[1:], (-1, 2)) * (width, height)
        return {
            "category_id": int(row[0]),
            "segmentation": [points.ravel().tolist()],
            "box_area": np.ptp(points, 0).prod(),
        }
    x, y, box_width, box_height = np.multiply(row[1:5], (width, height, width, height))
    box = [x - box_width / 2, y - box_height / 2, box_width, box_height]
    record = {"category_id": int(row[0]), "bbox": box, "box_area": box_width * box_height}
    if task == "pose":
        keypoints = np.reshape(row[5:], (-1, 3)) * (width, height, 1)
        record |= {"keypoints": keypoints.ravel().tolist(), "num_keypoints": int((keypoints[:, 2] > 0).sum())}
    return record


def iter_detections(result, task):
    boxes = result.obb if task == "obb" else result.boxes
    rows = zip(boxes.xyxy.tolist(), boxes.cls.tolist(), boxes.conf.tolist(), strict=True)
    for index, ((left, top, right, bottom), class_id, score) in enumerate(rows):
        record = {"category_id": int(class_id), "score": score, "box_area": (right - left) * (bottom - top)}
        if task == "obb":
            record["segmentation"] = [boxes.xyxyxyxy[index].ravel().tolist()]
        elif task == "segment":
            record["segmentation"] = rle.encode(np.asfortranarray(result.masks.data[index].numpy(), np.uint8))
        elif task == "pose":
            record["keypoints"] = result.keypoints.data[index].ravel().tolist()
        yield record | {"bbox": [left, top, right - left, bottom - top]}


def count_false_positives(evaluation, label_count, false_scores):
    """Return the number of `false_scores` above the confidence that reaches each recall, at an IoU of 0.5."""
    results = [result for result in evaluation.evalImgs if result and result["aRng"] == evaluation.params.areaRng[0]]
    true_scores = np.concatenate([np.array(result["dtScores"])[result["dtMatches"][0] > 0] for result in results])
    true_scores = np.sort(true_scores)[::-1]
    ranks = {recall: int(np.ceil(recall * label_count)) - 1 for recall in RECALL_LEVELS}
    return {
        recall: int((false_scores >= true_scores[rank]).sum())
        for recall, rank in ranks.items()
        if rank < len(true_scores)
    }
