import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import oblong

PERFECT = {"boxes": [[0, 0, 10, 10]], "scores": [0.9], "labels": [0]}


@pytest.fixture
def dataset(tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    labels = oblong.Labels.of([[0, 0, 10, 10]], [0])
    return oblong.Dataset.from_memory([tmp_path / "a.png"], [labels]).subset([0, 0])


def test_compute_map_matches_pycocotools_on_the_source_file(tmp_path, capsys):
    rng, images, annotations, results, predictions = np.random.default_rng(0), [], [], [], []
    for index in range(12):
        Image.new("RGB", (200, 200)).save(tmp_path / f"{index:02}.png")
        images.append({"id": index + 50, "file_name": f"{index:02}.png", "width": 200, "height": 200})
        boxes, class_ids = rng.integers(20, 90, (index % 6, 4)), rng.integers(0, 3, index % 6)
        noisy_boxes, scores = boxes + rng.normal(0, 3, boxes.shape), rng.random(len(boxes))
        labels = np.where(rng.random(len(boxes)) < 0.8, class_ids, 3)  # class 3 has no ground truth
        for row, box in enumerate(boxes.tolist()):
            truth = {
                "bbox": box,
                "area": box[2] * box[3],
                "category_id": int(class_ids[row]) + 1,
                "iscrowd": int(row == 3),
            }
            annotations.append(truth | {"id": len(annotations) + 1, "image_id": index + 50})
            result = {"bbox": noisy_boxes[row].tolist(), "category_id": int(labels[row]) + 1, "score": scores[row]}
            results.append(result | {"image_id": index + 50})
        corners = noisy_boxes.reshape(-1, 2, 2).cumsum(1).reshape(-1, 4)
        predictions.append((index, {"boxes": corners, "scores": scores, "labels": labels}))
    categories = [{"id": number, "name": name} for number, name in enumerate("abcd", 1)]
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (path := tmp_path / "instances.json").write_text(json.dumps(document))

    metrics = oblong.compute_map(oblong.open_dataset(path), predictions)

    assert not capsys.readouterr().out
    reference = COCOeval(truth := COCO(path), truth.loadRes(results), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert 0.1 < reference.stats[0] < 0.9
    assert metrics == pytest.approx(dict(zip(("mAP50-95", "mAP50", "mAP75"), reference.stats[:3], strict=True)))


@pytest.mark.parametrize(("indices", "expected"), [([0, 1], 1), ([1], 51 / 101), ([], 0)])
def test_compute_map_counts_missing_images_as_misses(dataset, indices, expected):
    assert oblong.compute_map(dataset, [(index, PERFECT) for index in indices])["mAP50-95"] == pytest.approx(expected)


@pytest.mark.parametrize(("indices", "message"), [([0, 0], "twice"), ([2], "from 0 to 1")])
def test_compute_map_invalid_index_raises(dataset, indices, message):
    with pytest.raises(oblong.OptionError, match=message):
        oblong.compute_map(dataset, [(index, PERFECT) for index in indices])
