"""Public datasets and files written by other tools, compared with independent readers."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import oblong
from oblong.datasets.split_names import is_image_file
from tests.synthetic_datasets import read_files


def test_edge_cases_give_expected_results_and_stay_unchanged(shared, tmp_path):
    subprocess.run([sys.executable, shared / "cases/make_cases.py", tmp_path], check=True)
    before, cases = read_files(tmp_path), sorted(tmp_path.iterdir())
    assert len(cases) >= 50
    for case in cases * 2:  # the second time from the saved index
        expected = json.loads((case / "expected.json").read_text())
        if "error" in expected:
            with pytest.raises(oblong.DatasetError) as error_info:
                oblong.open_dataset(case / expected["open"])
            assert all(word.lower() in str(error_info.value).lower() for word in expected["error"]), case.name
            continue
        dataset = oblong.open_dataset(case / expected["open"])
        assert sorted(path.name for path in dataset.paths) == sorted(expected["images"]), case.name
        for path, size, labels in zip(dataset.paths, dataset.sizes.tolist(), dataset.labels, strict=True):
            expected_image = expected["images"][path.name]
            assert (
                size == [expected_image["height"], expected_image["width"]] == list(oblong.read_image(path).shape[:2])
            ), case.name
            assert [dataset.names[index] for index in labels.classes] == expected_image["names"], case.name
            np.testing.assert_allclose(
                labels.boxes, np.reshape(expected_image["boxes"], (-1, 4)), atol=0.01, err_msg=case.name
            )
        assert all(name in " ".join(map(str, dataset.problems)) for name in expected["mentions"]), case.name
    assert read_files(tmp_path) == before


CVAT = {"label_2": [0, 2, 4, 4], "label_4": [3, 3, 5, 6]}
ROBOFLOW = {"label_0": [2, 1, 5, 2], "label_1": [0, 0, 2, 4]}
EXPORTS = {
    "cvat/coco_instances": {"b": [2, 2, 5, 3]},
    "cvat/coco_person_keypoints": {"b": [2, 2, 5, 3]},
    "cvat/voc_dataset1": {"cat": [1, 2, 3, 4], "person": [4, 5, 6, 7]},
    "cvat/yolo": CVAT,
    **{
        f"cvat/yolov8_detection{suffix}": CVAT
        for suffix in ("", "_with_list_of_imgs", "_with_list_of_names", "_with_subset_txt")
    },
    "cvat/yolov8_oriented_boxes": {"label_2": [0.2, 1.5, 4.8, 6.5], "label_4": [3.6, 0, 8.4, 6.1]},
    **{f"cvat/yolov8_pose{suffix}": {"skeleton_label": [0, 2, 4, 4]} for suffix in ("", "_two_values_per_point")},
    "cvat/yolov8_segmentation": {"label_2": [1.5, 1, 6, 5], "label_4": [3, 1.5, 6, 7.5]},
    **{f"roboflow/{name}": ROBOFLOW for name in ("coco", "voc", "yolo")},
    "roboflow/yolo_obb": {"label_0": [0, 0, 2, 2], "label_1": [1, 1, 5, 5]},
}


@pytest.mark.parametrize("name", EXPORTS)
def test_cvat_and_roboflow_exports_give_expected_boxes(shared, name):
    dataset = oblong.open_dataset(shared / "data/exports" / name)
    objects = dataset.labels.values
    assert [dataset.names[index] for index in objects.classes] == list(EXPORTS[name])
    np.testing.assert_allclose(objects.boxes, list(EXPORTS[name].values()), atol=0.05)
    if "yolov8_pose" in name:
        np.testing.assert_allclose(objects.keypoints[0], [[1.5, 2, 2], [4.5, 4, 2], [7.5, 6, 2]], atol=1e-4)


def test_every_format_agrees_with_pillow_or_is_refused_by_name(shared):
    files = [path for path in (shared / "data/formats").rglob("*") if is_image_file(path.name)]
    dataset = oblong.Dataset.from_memory(files, channels=3)
    assert sorted(problem.file for problem in dataset.problems) == sorted(map(str, set(files) - set(dataset.paths)))
    for path in set(files) - set(dataset.paths):
        with pytest.raises(OSError):
            Image.open(path).load()
    for path, size in zip(dataset.paths, dataset.sizes.tolist(), strict=True):
        pixels, reference = oblong.read_image(path), ImageOps.exif_transpose(Image.open(path))
        assert list(pixels.shape[:2]) == size, path
        if reference.mode.startswith("I"):  # Pillow would clip these
            reference = Image.fromarray(np.rint(np.asarray(reference) / 257).astype(np.uint8))
        assert np.abs(pixels - np.asarray(reference.convert("RGBA"), float)[..., :3]).mean() < 2, path


def test_voc100_has_the_same_boxes_in_three_formats(shared):
    def read_boxes(source):
        dataset = oblong.open_dataset(shared / "data/voc100/gts" / source)
        objects, stems = dataset.labels.values, [path.stem for path in dataset.paths]
        return [
            (stems[i], dataset.names[c], box)
            for i, c, box in zip(dataset.labels.row_indices, objects.classes, objects.boxes, strict=True)
        ]

    voc = read_boxes("pascalvoc_format")
    assert len(voc) == 273
    for other in read_boxes("coco_format_v1/instances_default.json"), read_boxes("yolo_format/obj.data"):
        assert len(other) == 273
        for stem, name, box in voc:
            assert min(np.abs(box - row[2]).max() for row in other if row[:2] == (stem, name)) <= 1


@pytest.mark.parametrize(("iou_type", "min_score"), [("bbox", 0.9999), ("keypoints", 0.9999), ("segm", 0.95)])
def test_coco_labels_round_trip_through_evaluation_loader(shared, iou_type, min_score):
    file = (
        shared
        / f"data/tiny_coco/annotations/{'person_keypoints' if iou_type == 'keypoints' else 'instances'}_val2017.json"
    )
    truth, dataset, detections = COCO(file), oblong.open_dataset(file), []
    ids = {
        entry.get("file_name") or entry["name"]: entry["id"] for entry in [*truth.imgs.values(), *truth.cats.values()]
    }
    for batch in oblong.Loader.for_evaluation(dataset, 512):
        for index, labels, placement in zip(batch.indices, batch.labels, batch.placements, strict=True):
            inverse, labels = placement.inverse, labels[~labels.crowd]
            for row, (x1, y1, x2, y2) in enumerate(inverse.boxes(labels.boxes).tolist()):
                entry = {
                    "image_id": ids[dataset.paths[index].name],
                    "category_id": ids[dataset.names[labels.classes[row]]],
                    "score": 1,
                }
                if iou_type == "bbox":
                    detections.append(entry | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
                elif iou_type == "segm":
                    mask = inverse.masks(labels[row].masks(batch.canvas)[0])
                    detections.append(entry | {"segmentation": coco_mask.encode(np.asfortranarray(mask))})
                elif labels.keypoints[row, :, 2].any():
                    detections.append(entry | {"keypoints": inverse.points(labels.keypoints[row]).ravel().tolist()})
    evaluator = COCOeval(truth, truth.loadRes(detections), iou_type)
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert evaluator.stats[1 if iou_type == "segm" else 0] >= min_score
