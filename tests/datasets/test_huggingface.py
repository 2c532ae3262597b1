import numpy as np
import pytest

from oblong import Augment, Dataset, DatasetError, Loader, OptionError, Recipe, open_dataset
from oblong.io import image_decoding, image_objects
from tests.synthetic_datasets import snapshot_batches, write_dataset

datasets = pytest.importorskip("datasets")

PIXELS = np.zeros((100, 200, 3), np.uint8)
FROM_CORNERS = {
    "xyxy": lambda boxes: boxes,
    "xywh": lambda boxes: np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]),
    "cxcywh": lambda boxes: np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return open_dataset(write_dataset(tmp_path_factory.mktemp("files"), 21, suffix=".jpg"))


def convert_to_table(files, box_format="xywh", is_list_of_dicts=False, embeds_bytes=True):
    fields = {"bbox": datasets.List(datasets.Value("float64"), 4), "category": datasets.ClassLabel(names=files.names)}
    rows = []
    for path, labels in zip(files.paths, files.labels, strict=True):
        columns = FROM_CORNERS[box_format](labels.boxes.astype(float)).tolist(), labels.classes.tolist()
        objects = [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]
        image = {"bytes": path.read_bytes() if embeds_bytes else None, "path": path.name if embeds_bytes else str(path)}
        rows.append(
            {"image": image, "objects": objects if is_list_of_dicts else dict(zip(fields, columns, strict=True))}
        )
    objects = datasets.List(fields) if is_list_of_dicts else {name: datasets.List(f) for name, f in fields.items()}
    return datasets.Dataset.from_list(rows, datasets.Features(image=datasets.Image(), objects=objects))


def make_table(**columns):
    """Return a table with `columns` and one 200 x 100 image for each row."""
    images = [datasets.Image().encode_example(PIXELS)] * len(next(iter(columns.values())))
    return datasets.Dataset.from_dict({"image": images, **columns}).cast_column("image", datasets.Image())


def load_batches(dataset, size=64, **options):
    return snapshot_batches(Loader(dataset, size, 4, augment=Augment(), recipe=Recipe(), **options))


@pytest.mark.parametrize("box_format", FROM_CORNERS)
@pytest.mark.parametrize("is_list_of_dicts", [False, True])
def test_table_gives_the_batches_of_its_files(files, box_format, is_list_of_dicts):
    table = convert_to_table(files, box_format, is_list_of_dicts)
    dataset = Dataset.from_huggingface(table, box_format)
    assert dataset.names == files.names and not dataset.problems
    assert load_batches(dataset) == load_batches(files)


def test_saved_and_reordered_table_resumes_and_uses_the_disk_cache(files, tmp_path):
    convert_to_table(files).save_to_disk(tmp_path / "table", num_shards=3)
    rows = np.random.default_rng(0).permutation(len(files))[:16]
    first, second = (
        Dataset.from_huggingface(datasets.load_from_disk(tmp_path / "table").select(rows), "xywh") for _ in range(2)
    )
    assert load_batches(first, cache="disk") == load_batches(second, cache="disk") == load_batches(files.subset(rows))
    loader, resumed = Loader(first, 64, 4, cache="disk"), Loader(second, 64, 4, cache="disk")
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert snapshot_batches(batches) == snapshot_batches(resumed) and resumed.stats.decoded == 0


def test_table_of_paths_uses_the_files(files):
    assert Dataset.from_huggingface(convert_to_table(files, embeds_bytes=False), "xywh").paths == files.paths


def test_opening_a_table_and_starting_a_loader_decode_nothing(files, monkeypatch):
    table, calls = convert_to_table(files), []
    monkeypatch.setattr(datasets.Image, "decode_example", lambda *args, **kwargs: calls.append(args))
    for module in image_decoding, image_objects:
        monkeypatch.setattr(module, "decode_image", lambda *args: calls.append(args))
    assert len(Loader(Dataset.from_huggingface(table, "xywh")).data) == len(files) and not calls


def test_coco128_table_gives_the_batches_of_its_files(shared):
    files = open_dataset(shared / "data/coco128")
    dataset = Dataset.from_huggingface(convert_to_table(files))
    assert load_batches(dataset, 128) == load_batches(files, 128)


@pytest.mark.parametrize("box_format", FROM_CORNERS)
def test_box_format_is_inferred_if_only_one_fits(box_format):
    corners = np.array([[0, 0, 40, 30], [150, 60, 200, 100]], float)
    table = make_table(objects=[{"bbox": FROM_CORNERS[box_format](corners).tolist()}] * 12)
    assert np.array_equal(Dataset.from_huggingface(table).labels[0].boxes, corners)
    for other_format in FROM_CORNERS.keys() - {box_format}:
        with pytest.raises(OptionError, match=f"do not have box_format='{other_format}'"):
            Dataset.from_huggingface(table, other_format)


def test_ambiguous_box_format_is_refused():
    with pytest.raises(OptionError, match=r"ambiguous.*\[20.0, 20.0, 30.0, 40.0\].*box_format='xywh'"):
        Dataset.from_huggingface(make_table(objects=[{"bbox": [[20, 20, 30, 40]]}]))


def test_normalized_boxes_must_be_declared():
    table = make_table(objects=[{"bbox": [[0.5, 0.5, 0.25, 0.5]], "segmentation": [[[0, 0, 0.5, 0, 0.5, 1]]]}])
    with pytest.raises(OptionError, match="normalized=True"):
        Dataset.from_huggingface(table, "cxcywh")
    labels = Dataset.from_huggingface(table, "cxcywh", normalized=True).labels[0]
    assert labels.boxes.tolist() == [[75, 25, 125, 75]]
    assert labels.polygons[0][0].tolist() == [[0, 0], [100, 0], [100, 100]]
    with pytest.raises(OptionError, match="normalized=False"):
        Dataset.from_huggingface(make_table(objects=[{"bbox": [[5, 5, 9, 9]]}]), "xywh", normalized=True)


def test_string_classes_crowds_and_invalid_objects():
    box = [10, 10, 50, 40]
    rows = [("dog", box, 0), ("cat", box, 1), ("Cat ", [1, 2, 3], 0), (None, box, 0), ("dog", [None, 1, 9, 9], 0)]
    objects = [dict(zip(("label", "bbox", "iscrowd"), row, strict=True)) for row in rows]
    table = make_table(annotations=[objects, [], None])
    dataset = Dataset.from_huggingface(table, "xyxy", names=["dog", "cat"])
    assert dataset.names == ["dog", "cat"] and dataset.labels.lengths.tolist() == [2, 0, 0]
    assert dataset.labels[0].classes.tolist() == [0, 1] and dataset.labels[0].crowd.tolist() == [False, True]
    kinds = {problem.kind for problem in dataset.problems}
    assert kinds == {"merged classes", "invalid box", "unknown class", "not a number"}


def test_labels_are_scaled_from_a_declared_size():
    table = make_table(objects=[{"bbox": [[200, 100, 200, 100]]}], width=[400], height=[200])
    dataset = Dataset.from_huggingface(table, "xywh")
    assert dataset.labels[0].boxes.tolist() == [[100, 50, 200, 100]] and dataset.problems[0].kind == "wrong size"


def test_classification_table_has_image_classes():
    class_label = datasets.ClassLabel(names=["cat", "dog"])
    dataset = Dataset.from_huggingface(make_table(label=[1, 0, 1]).cast_column("label", class_label))
    assert dataset.names == ["cat", "dog"] and dataset.image_classes.tolist() == [1, 0, 1]
    assert Dataset.from_huggingface(make_table(label=["b", "a"])).image_classes.tolist() == [1, 0]
    assert Dataset.from_huggingface(make_table(label=[-1, -1]).cast_column("label", class_label)).image_classes is None


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ({"objects": [{"corners": [[1, 1, 9, 9]]}]}, OptionError, "'objects' has no field named bbox"),
        ({"bboxes": [[[1, 1, 9, 9]]]}, OptionError, "'bboxes' has no field named bbox"),
        ({"objects": [{"bbox": [[1, 1, 9, 9]], "category": [0, 1]}]}, DatasetError, "Row 0 .* 1 entries .* 2 in"),
        ({"objects": [{"bbox": [[1, 1, 9, 9]], "category": [0], "label": [1]}]}, OptionError, "class_field"),
        ({"objects": [{"bbox": [[1, 1, 9, 9]], "kind": ["cat"]}]}, OptionError, "class_field"),
        ({"objects": [{"bbox": ["1 1 9 9"]}]}, DatasetError, "a list is expected"),
        ({"label": [0, -1]}, OptionError, "The column 'label'"),
    ],
)
def test_unclear_table_is_refused(columns, error, message):
    with pytest.raises(error, match=message):
        Dataset.from_huggingface(make_table(**columns), "xyxy")


def test_other_table_types_are_refused():
    table = make_table(label=[0])
    with pytest.raises(OptionError, match=r"splits \['train'\]"):
        Dataset.from_huggingface(datasets.DatasetDict(train=table))
    for other in table.to_iterable_dataset(), "name":
        with pytest.raises(OptionError, match="without streaming"):
            Dataset.from_huggingface(other)


def test_missing_image_is_excluded(files):
    images = [{"bytes": files.paths[0].read_bytes(), "path": None}, None, {"bytes": None, "path": "missing.jpg"}]
    table = datasets.Dataset.from_dict({"image": images}).cast_column("image", datasets.Image())
    dataset = Dataset.from_huggingface(table)
    assert len(dataset) == 1 and [problem.file for problem in dataset.problems] == ["<memory>/1", "missing.jpg"]
