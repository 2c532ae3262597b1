"""Pretrained DETR's mAP on some COCO photos, through oblong's batches and through its own processor.

python -m benchmarks.detr ../shared/data/tiny_coco/annotations/instances_val2017.json
"""

import contextlib
import io
import sys

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import oblong
from oblong.integrations.torch import Loader, for_detr, from_detr

MODEL = "facebook/detr-resnet-50"


def predict_with_oblong(model, dataset):
    for batch in Loader.for_evaluation(dataset, 800, 2, rule="short", max_size=1333):
        inputs = for_detr(batch)
        output = model(inputs["pixel_values"], inputs["pixel_mask"])
        scores, classes = output.logits.softmax(-1)[..., :-1].max(-1)
        yield from zip(batch.indices.tolist(), from_detr(output.pred_boxes, batch), scores, classes, strict=True)


def predict_with_processor(model, dataset):
    processor = AutoImageProcessor.from_pretrained(MODEL)
    for index, path in enumerate(dataset.paths):
        output = model(**processor(Image.open(path).convert("RGB"), return_tensors="pt"))
        (detections,) = processor.post_process_object_detection(output, 0, [dataset.sizes[index].tolist()])
        yield index, detections["boxes"], detections["scores"], detections["labels"]


def compute_coco_map(annotation_path, dataset, results):
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO(annotation_path)
        ids = {image["file_name"]: image_id for image_id, image in ground_truth.imgs.items()}
        rows = [
            np.column_stack(
                [[ids[dataset.paths[i].name]] * len(boxes), boxes[:, :2], boxes[:, 2:] - boxes[:, :2], *columns]
            )
            for i, boxes, *columns in results
        ]
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(np.concatenate(rows)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[0]


if __name__ == "__main__":
    dataset, detr = oblong.open_dataset(sys.argv[1]), AutoModelForObjectDetection.from_pretrained(MODEL).eval()
    with torch.inference_mode():
        for predict in predict_with_oblong, predict_with_processor:
            print(
                f"{predict.__name__}: mAP {compute_coco_map(sys.argv[1], dataset, predict(detr, dataset)):.4f}",
                flush=True,
            )
