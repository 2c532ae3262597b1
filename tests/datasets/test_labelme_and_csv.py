import base64
import json

import cv2
import numpy as np
import pytest

from oblong import DatasetError, open_dataset, open_splits
from tests.datasets import samples
from tests.datasets.samples import OBJECTS, get_objects, write_file


def test_labelme_shapes_give_boxes_and_masks(tmp_path):
    mask = np.zeros((10, 20), np.uint8)
    mask[2:8, 5:15] = 1
    encoded_mask = base64.b64encode(cv2.imencode(".png", mask)[1]).decode()
    shapes = [
        {"label": "cat", "shape_type": "rectangle", "points": [[40, 30], [10, 9]]},
        {"label": "dog", "group_id": 1, "points": [[0, 0], [10, 0], [10, 10]]},
        {"label": "ball", "shape_type": "circle", "points": [[50, 30], [53, 34]]},
        {"label": "dog", "group_id": 1, "shape_type": "rectangle", "points": [[20, 20], [30, 40]]},
        {"label": "rug", "shape_type": "mask", "points": [[60, 40], [79, 49]], "mask": encoded_mask},
        {"label": "nose", "shape_type": "point", "points": [[5, 5]]},
        {"label": "__ignore__", "points": [[0, 0], [9, 0], [9, 9]]},
    ]
    samples.write_labelme(tmp_path, tmp_path)
    write_file(tmp_path / "wide.json", json.dumps({"shapes": shapes, "imagePath": "..\\old\\wide.jpg"}))
    dataset = open_dataset(tmp_path)
    expected = [
        ("cat", [10, 9, 40, 30]),
        ("dog", [0, 0, 30, 40]),
        ("ball", [45, 25, 55, 35]),
        ("rug", [65, 42, 75, 48]),
    ]
    assert get_objects(dataset)["wide"] == expected
    assert dataset.labels[1].polygons.lengths.tolist() == [0, 2, 1, 1]
    np.testing.assert_array_equal(dataset.labels[1].masks((60, 100))[3, 40:50, 60:80], mask)
    [problem] = dataset.problems
    assert "shape 6 is a 'point'" in str(problem)


@pytest.mark.parametrize(
    "modify",
    [
        lambda text: text,
        lambda text: "\ufeffPets\r\n\r\n" + text.replace(",", ";").replace(";40;", ";40,0;").replace("\n", "\r\n"),
        lambda text: text.replace("xmin", "X Min").replace("class", "Label").replace(",", "\t") + "\t\t\n",
        lambda text: text + text.partition("\n")[0],
        lambda text: "wide.jpg,10,9,40,30,cat\ntall.jpg,6,15,30,45,dog\nwide.jpg,55,24,90,51,dog\n",
    ],
)
def test_csv_variants_give_the_same_objects(tmp_path, modify):
    source = samples.write_csv(tmp_path, tmp_path / "_annotations.csv")
    write_file(source, modify(source.read_text()))
    for dataset in open_dataset(source), open_dataset(tmp_path):
        assert (get_objects(dataset), dataset.problems) == (OBJECTS, [])


@pytest.mark.parametrize(
    ("corners", "expected"), [(",,,,", {"tall": []}), ("dog,x,1,9,9", {}), ('dog,1,1,"1,234",9', {})]
)
def test_csv_empty_row_is_background_and_invalid_row_excludes_its_image(tmp_path, corners, expected):
    source = samples.write_csv(tmp_path, tmp_path / "boxes.csv")
    write_file(source, source.read_text().replace("dog,6,15,30,45", corners))
    assert get_objects(open_dataset(source)) == {"wide": OBJECTS["wide"]} | expected


def test_csv_point_may_group_thousands_beside_semicolons(tmp_path):
    source = samples.write_csv(tmp_path, tmp_path / "boxes.csv")
    write_file(source, source.read_text().replace(",", ";").replace("dog;6;", "dog;1.006;"))
    assert "'1.006', which is ambiguous" in " ".join(map(str, open_dataset(source).problems))


def test_csv_class_spellings_are_merged_or_reported(tmp_path):
    samples.write_images(tmp_path)
    names = ["caf\xe9", "caf\xe9", "cafe\u0301", "caf\xe9."]
    source = write_file(
        tmp_path / "a.csv", "".join(f"wide.jpg,{x}e0,1,30,30,{name},\n" for x, name in enumerate(names))
    )
    dataset = open_dataset(source)
    assert dataset.labels[0].classes.tolist() == [0, 0, 0, 1]
    assert [problem.kind for problem in dataset.problems] == ["merged classes", "similar classes"]


def test_empty_annotation_file_is_reported(tmp_path):
    samples.write_images(tmp_path)
    write_file(tmp_path / "_annotations.csv", "")
    [problem] = open_dataset(tmp_path).problems
    assert "_annotations.csv: is empty" in str(problem)


def test_csv_files_define_the_splits(tmp_path):
    for split in "train", "val":
        samples.write_csv(tmp_path / "images" / split, tmp_path / f"data/{split}_labels.csv")
    splits = open_splits(tmp_path)
    assert [dataset.paths[0].parent.name for dataset in (splits.train, splits.val)] == ["train", "val"]


def test_csv_without_box_columns_is_refused(tmp_path):
    with pytest.raises(DatasetError, match="needs a header with the columns"):
        open_dataset(write_file(tmp_path / "a.csv", "filename,x,y,w,h,class\na.jpg,1,2,3,4,cat\n"))


def write_csv_with_split_column(directory, wide_split, tall_split):
    source = samples.write_csv(directory, directory / "boxes.csv")
    header, *rows = source.read_text().splitlines()
    rows = [f"{row},{wide_split if row.startswith('wide') else tall_split}" for row in rows]
    return write_file(source, "\n".join([f"{header},Split", *rows]))


@pytest.mark.parametrize("split", ["Valid", "test"])
def test_csv_split_column_defines_the_splits(tmp_path, split):
    for path in write_csv_with_split_column(tmp_path, "TRAIN", split), tmp_path:
        assert get_objects(open_dataset(path)) == {"wide": OBJECTS["wide"]}
        assert get_objects(open_dataset(path, split)) == {"tall": OBJECTS["tall"]}


def test_csv_split_column_without_split_names_is_ignored(tmp_path):
    assert get_objects(open_dataset(write_csv_with_split_column(tmp_path, "0", "1"))) == OBJECTS


def test_csv_row_without_a_split_is_refused(tmp_path):
    with pytest.raises(DatasetError, match="line 4: the row has no split"):
        open_dataset(write_csv_with_split_column(tmp_path, "train", ""))
