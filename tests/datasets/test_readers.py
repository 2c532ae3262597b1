import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import oblong
from oblong import DatasetError, Labels, open_dataset, open_splits
from oblong.datasets.formats.coco.number_parser import parse_number_lists
from oblong.datasets.formats.yolo.yaml_loader import load_yaml
from oblong.datasets.rle_validation import compress_counts
from oblong.io import limits
from tests.datasets import samples
from tests.datasets.samples import OBJECTS, get_objects, write_file
from tests.synthetic_datasets import read_files

WRITERS = [
    samples.write_yolo,
    samples.write_darknet,
    samples.write_coco,
    samples.write_coco_with_shapes,
    samples.write_voc,
    lambda root: samples.write_labelme(root, root),
    lambda root: samples.write_csv(root, root / "boxes.csv"),
]


@pytest.mark.parametrize("write", WRITERS)
def test_open_dataset_each_format_gives_the_same_table(tmp_path, write):
    source = write(tmp_path)
    before = read_files(tmp_path)
    for dataset in open_dataset(source), open_dataset(tmp_path):
        assert get_objects(dataset) == OBJECTS
        assert dict(zip((path.stem for path in dataset.paths), map(tuple, dataset.sizes), strict=True)) == samples.SIZES
        assert not dataset.problems
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    "modify",
    [
        lambda text: text.replace(" ", ","),
        lambda text: text.replace(" ", ";").replace(".", ","),
        lambda text: text.replace(" ", "\t").replace("\n", "\r\n\r\n"),
        lambda text: "\ufeff# made by hand\n" + text.strip(),
        lambda text: text.replace("\n", "\r"),
    ],
)
def test_yolo_separator_and_line_end_variants_are_equivalent(tmp_path, modify):
    source = samples.write_yolo(tmp_path)
    for file in tmp_path.glob("labels/train/*"):
        write_file(file, modify(file.read_text()))
    dataset = open_dataset(source)
    assert (get_objects(dataset), dataset.problems) == (OBJECTS, [])


@pytest.mark.parametrize(
    "row", ["0 0.5 0.5 0.2", "7 0.5 0.5 0.2 0.2", "0 x 0.5 0.2 0.2", "0 nan 0.5 0.2 0.2", "0 50 30 9 9"]
)
def test_yolo_invalid_row_is_skipped(tmp_path, row):
    source, file = samples.write_yolo(tmp_path), tmp_path / "labels/train/wide.txt"
    write_file(file, file.read_text().replace("\n", f"\n{row}\n", 1))
    dataset = open_dataset(source)
    assert get_objects(dataset) == OBJECTS
    [problem] = map(str, dataset.problems)
    assert "wide.txt, line 2" in problem and "skipped" in problem


@pytest.mark.parametrize(
    ("write", "file", "content"),
    [
        (samples.write_yolo, "labels/train/tall.txt", b"\xff\xfe0\0"),
        (samples.write_yolo, "labels/train/tall.txt", "dog here"),
        (samples.write_yolo, "images/train/tall.jpg", "not an image"),
        (samples.write_voc, "Annotations/tall.xml", "<annotation><object>"),
    ],
)
def test_unreadable_file_excludes_its_image(tmp_path, write, file, content):
    source = write(tmp_path)
    write_file(tmp_path / file, content)
    dataset = open_dataset(source)
    assert get_objects(dataset) == {"wide": OBJECTS["wide"]}
    assert any(file in str(problem) for problem in dataset.problems)


@pytest.mark.parametrize(("rows", "cause"), [("0 50 30 20 20", "in pixels"), ("", "no label"), (None, "no label")])
def test_yolo_without_usable_labels_is_refused(tmp_path, rows, cause):
    source = samples.write_yolo(tmp_path)
    for file in tmp_path.glob("labels/train/*"):
        file.unlink() if rows is None else write_file(file, rows)
    with pytest.raises(DatasetError, match=cause):
        open_dataset(source)


def test_coco_polygons_masks_and_keypoints_are_read(tmp_path):
    dataset = open_dataset(samples.write_coco_with_shapes(tmp_path))
    wide, tall = dataset.labels
    assert [len(part) for part in wide.polygons[0]] == [3, 4]
    assert wide.keypoints[0].tolist() == [[12, 10, 2], [38.5, 28, 1], [0, 0, 0]]
    assert dataset.flip_index == (1, 0, 2)
    expected = np.zeros((60, 100))
    expected[24:51, 55:90] = 1
    np.testing.assert_array_equal(wide.masks((60, 100))[1], expected)
    assert tall.crowd.tolist() == [True]
    assert sum(len(batch.yolo_targets()) for batch in oblong.Loader(dataset, 64)) == 2


@pytest.mark.parametrize("count", [5, 4000])  # 4000 uses the compiled parser.
def test_parse_number_lists_agrees_with_json(count):
    rng = np.random.default_rng(count)
    lists = [
        [(rng.normal(size=6) * 10.0 ** rng.integers(-9, 9)).tolist() for _ in range(rng.integers(3))]
        for _ in range(count)
    ]
    parsed = parse_number_lists(
        [json.dumps(entry, indent=index % 2 or None).encode() for index, entry in enumerate(lists)], float
    ).lists
    assert parsed.lengths.tolist() == list(map(len, lists))
    np.testing.assert_allclose(parsed.values.values, [n for entry in lists for part in entry for n in part], rtol=1e-12)


def test_open_splits_matches_classes_by_name(tmp_path):
    samples.write_coco(tmp_path, "val", ["dog", "cat"])
    splits = open_splits(samples.write_coco(tmp_path))
    assert splits.val.names == splits.train.names == ["cat", "dog"]
    assert get_objects(splits.val) == OBJECTS
    assert {path.parent.name for path in splits.val.paths} == {"val2017"}


def test_images_option_overrides_nearby_directory(tmp_path):
    source = samples.write_coco(tmp_path / "a")
    samples.write_images(tmp_path / "elsewhere")
    assert {path.parent.name for path in open_dataset(source, images=tmp_path / "elsewhere").paths} == {"elsewhere"}


def test_class_directories_give_image_classes(tmp_path):
    for name in "dog", "cat":
        samples.write_images(tmp_path / name)
    dataset = open_dataset(tmp_path)
    assert [dataset.names[index] for index in dataset.image_classes] == [path.parent.name for path in dataset.paths]


def test_from_memory_validates_images_and_labels(tmp_path):
    samples.write_images(tmp_path)
    labels = [Labels.of([[10, 9, 140, 30]], [1]), Labels.of()]
    dataset = oblong.Dataset.from_memory([tmp_path / "wide.jpg", tmp_path / "gone.jpg"], labels, ["cat", "dog"])
    assert get_objects(dataset) == {"wide": [("dog", [10, 9, 100, 30])]}
    assert len(dataset.problems) == 2


def test_semantic_masks_are_found_and_padded_with_ignore(tmp_path):
    samples.write_images(tmp_path / "images/train")
    for stem, size in samples.SIZES.items():
        Image.new("L", size[::-1], 1).save(write_file(tmp_path / f"masks/train/{stem}.png", ""))
    dataset = open_dataset(write_file(tmp_path / "data.yaml", "train: images/train\nnames: [road, sky]"))
    [batch] = oblong.Loader(dataset, (100, 100))
    assert [np.bincount(mask.ravel())[[1, 255]].tolist() for mask in batch.semantic] == [[6000, 4000]] * 2


def test_yaml_tags_and_download_are_not_executed(tmp_path):
    source = samples.write_yolo(tmp_path)
    marker_path = tmp_path / "ran"
    write_file(
        source,
        source.read_text()
        + f"val: gone\ndownload: open(r'{marker_path}', 'w')\nx: !!python/object/apply:os.mkdir [{marker_path}]",
    )
    assert get_objects(open_dataset(source)) == OBJECTS
    with pytest.raises(DatasetError, match="gone"):
        open_dataset(source, "val")
    assert not marker_path.exists()


def test_xml_entities_are_not_expanded(tmp_path):
    source, file = samples.write_voc(tmp_path), tmp_path / "Annotations/wide.xml"
    entity = f'<!DOCTYPE annotation [<!ENTITY e SYSTEM "{write_file(tmp_path / "private", "secret").as_uri()}">]>'
    write_file(file, entity + file.read_text().replace("cat", "&e;"))
    dataset = open_dataset(source)
    assert dataset.names == ["dog"] and "wide.xml" in str(dataset.problems[0])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.yaml", "names: " + "[" * 100_000),
        ("data.yaml", "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))),
        ("data.yaml", "a: &a [*a]"),
        ("data.yaml", "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(70))),
        ("data.yaml", "#" * (limits.MAX_CONFIG_BYTES + 1)),
        ("train.json", '{"info": ' + "[" * 2_000_000),
        ("huge.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + (100_000).to_bytes(4) * 2 + b"\x08\x02" + bytes(11) + b"IDAT"),
    ],
    ids=["deep yaml", "aliases", "recursive alias", "deep aliases", "long yaml", "deep json", "huge image"],
)
def test_input_past_a_limit_is_refused(tmp_path, name, content):
    with pytest.raises(DatasetError, match=r"limit|too deeply|must have from"):
        open_dataset(write_file(tmp_path / name, content))


@pytest.mark.parametrize("write", WRITERS)
def test_corrupt_files_give_valid_labels_or_dataset_error(tmp_path, write):
    source, rng = write(tmp_path), np.random.default_rng(0)
    fragments = [
        b"",
        b"-",
        b"1e999",
        b"nan",
        b"null",
        b"[",
        b"]",
        b"{}",
        b'"',
        b"\0",
        b"\xff",
        b"\n",
        b",",
        b":",
        b"<",
        b"9" * 30,
        b".",
    ]
    files, outcomes = sorted(read_files(tmp_path).items()), set()
    for attempt in range(300):
        name, original_bytes = files[attempt % len(files)]
        corrupt_bytes = original_bytes
        for _ in range(rng.integers(1, 4)):
            offset = rng.integers(len(corrupt_bytes) + 1)
            corrupt_bytes = (
                corrupt_bytes[:offset]
                + fragments[rng.integers(len(fragments))]
                + corrupt_bytes[offset + rng.integers(4) :]
            )
        write_file(tmp_path / name, corrupt_bytes)
        try:
            dataset = open_dataset(source)
        except DatasetError:
            outcomes.add("rejected")
        else:
            outcomes.add("opened" if len(dataset) == len(OBJECTS) else "rejected")
            objects = dataset.labels.values
            assert (
                (objects.boxes >= 0) & (objects.boxes <= np.tile(dataset.sizes[dataset.labels.row_indices, ::-1], 2))
            ).all()
            assert set(objects.classes) <= set(range(len(dataset.names)))
        write_file(tmp_path / name, original_bytes)
    assert outcomes == {"opened", "rejected"}


def test_repeats_for_rare_classes(tmp_path):
    samples.write_images(tmp_path)
    labels = [oblong.Labels.of([[1, 1, 9, 9]] * len(classes), classes) for classes in [[0, 1, 1], [], *[[0]] * 34]]
    dataset = oblong.Dataset.from_memory([tmp_path / "wide.jpg"] * 36, labels)
    assert dataset.repeats_for_rare_classes(0.25).tolist() == [3] + [1] * 35  # sqrt(0.25 / (1 / 36))


def test_darknet_empty_names_file_is_refused(tmp_path):
    source = samples.write_darknet(tmp_path)
    write_file(tmp_path / "obj.names", "")
    with pytest.raises(DatasetError, match=r"obj\.names: is empty"):
        open_dataset(source)


def test_yolo_missing_split_is_not_replaced_by_another(tmp_path):
    source = write_file(
        samples.write_yolo(tmp_path), "train: images/train\nval: night/images/train\nnames: [cat, dog]\n"
    )
    with pytest.raises(DatasetError, match="val images are not at"):
        open_dataset(source, "val")


def test_unlabeled_images_are_reported(tmp_path):
    source = write_file(samples.write_yolo(tmp_path / "yolo"), "train: [images/train, more]\nnames: [cat, dog]\n")
    samples.write_images(tmp_path / "yolo/more")
    (samples.write_voc(tmp_path / "voc") / "Annotations/tall.xml").unlink()
    for path, expected_text in (
        (source, "more"),
        (tmp_path / "voc", "tall"),
    ):
        (problem,) = open_dataset(path).problems
        assert expected_text in str(problem)


def test_load_yaml_keeps_strings_and_resolves_merges():
    text = b"base: &base {a: no, b: 007}\nmerged: {<<: *base, b: '~', c: ~}\n"
    assert load_yaml(text, "f")["merged"] == {"a": "no", "b": "~", "c": None}
    with pytest.raises(DatasetError, match="'a' twice"):
        load_yaml(b"a: 1\na: 2", "f")


@pytest.mark.parametrize("counts", [[5, 7], [2**25], [2**29 + 3, 2**28, 5, 2**27]])
def test_compress_counts_preserves_the_mask_area(counts):
    mask = {"size": [1, sum(counts)], "counts": compress_counts(np.array(counts, float))}
    assert coco_mask.area(mask) == sum(counts[1::2])
