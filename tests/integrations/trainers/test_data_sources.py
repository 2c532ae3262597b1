"""The forms of `data=`, and the protocols that Ultralytics selects by a dataset's paths."""

import json
import shutil

import pytest
import tifffile
import yaml
from PIL import Image
from ultralytics.data import utils as data_utils
from ultralytics.utils import DEFAULT_CFG_DICT, SETTINGS

import oblong
from oblong.integrations.ultralytics import YOLO, DetectionTrainer, OBBTrainer
from tests.integrations.trainers.training import record_log, run_training
from tests.synthetic_datasets import OBJECT_COUNTS, write_dataset


@pytest.fixture
def datasets_directory(tmp_path, monkeypatch):
    previous, directory = SETTINGS["datasets_dir"], tmp_path / "storage"
    SETTINGS["datasets_dir"] = str(directory)
    monkeypatch.setattr(data_utils, "DATASETS_DIR", directory, raising=False)  # Ultralytics 8.4.190 reads this
    yield directory
    SETTINGS["datasets_dir"] = previous


def open_training_files(data, directory, **settings):
    overrides = {"model": "yolo11n.yaml", "data": str(data), "device": "cpu", "project": str(directory)}
    return DetectionTrainer(overrides=overrides | settings).build_dataset(None).im_files


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_archive_is_extracted_without_running_its_download_entry(archive_format, datasets_directory, tmp_path):
    data = write_dataset(tmp_path / "shapes", 4, val=2)
    data.write_text(data.read_text() + yaml.safe_dump({"download": "raise SystemExit"}))
    archive = shutil.make_archive(tmp_path / "shapes", archive_format, tmp_path, "shapes")
    assert open_training_files(archive, tmp_path)[0] == str(datasets_directory / "shapes/images/train/0000.png")


def test_three_page_tiff_is_rejected_but_rgb_tiff_is_not(tmp_path):
    data = write_dataset(tmp_path / "data", 4, suffix=".tif")
    assert len(open_training_files(data, tmp_path)) == 4
    for path in data.parent.rglob("*.tif"):
        tifffile.imwrite(path, oblong.read_image(path).transpose(2, 0, 1), photometric="minisblack")
    with pytest.raises(oblong.DatasetError, match="TIFF pages"):
        open_training_files(data, tmp_path)


def test_invalid_archive_is_named(tmp_path):
    (tmp_path / "broken.zip").write_text("text")
    with pytest.raises(oblong.DatasetError, match=r"broken\.zip"):
        open_training_files(tmp_path / "broken.zip", tmp_path)


def test_log_counts_images_without_labels(tmp_path):
    data = write_dataset(tmp_path / "data", 14, val=2)
    (tmp_path / "data/labels/train/0000.txt").unlink()
    with record_log() as log:
        open_training_files(data, tmp_path)
    assert "oblong: train: 14 images, 28 instances, 3 without labels (background)." in log


def test_coco_layout_selects_the_official_protocol(tmp_path):
    data = write_dataset(tmp_path / "coco", 4, val=4)
    (tmp_path / "coco/val2017.txt").write_text("".join(f"./images/val/{index:04}.png\n" for index in range(4)))
    (tmp_path / "coco/annotations").mkdir()
    (tmp_path / "coco/annotations/instances_val2017.json").write_text('{"annotations": []}')
    data.write_text(data.read_text().replace("images/val", "val2017.txt"))
    validator = run_training(data, tmp_path).validator
    assert validator.is_coco and validator.class_map[11] == 13
    assert validator.data["path"] == tmp_path / "coco"


def test_dota_layout_writes_the_submission_files(tmp_path):
    data = write_dataset(tmp_path / "DOTAv1", 4, task="obb", val=2)
    for path in list((tmp_path / "DOTAv1").glob("*/val/*")):
        path.rename(path.with_stem(f"P{path.stem}__1024__0___0"))
    trainer = run_training(data, tmp_path, OBBTrainer, save_json=True, conf=1e-6, max_det=5)
    assert any((trainer.save_dir / "predictions_merged_txt").glob("Task1_*.txt"))


def test_relative_path_and_bundled_name_resolve_under_datasets_directory(datasets_directory, tmp_path):
    write_dataset(datasets_directory / "coco8", 4, val=2)
    data = tmp_path / "project/shapes.yaml"
    data.parent.mkdir()
    data.write_text("path: coco8\ntrain: images/train\nval: images/val\nnames: [a, b, c]\n")
    for source in (data, "coco8.yaml", "coco8"):
        assert open_training_files(source, tmp_path)[0] == str(datasets_directory / "coco8/images/train/0000.png")


def test_list_repeats_images_and_log_reports_images_in_both_splits(tmp_path):
    data = write_dataset(tmp_path / "data", 4, val=2)
    (tmp_path / "data/train.txt").write_text("./images/train/0000.png\n" * 3 + "./images/val/0001.png\n")
    data.write_text(data.read_text().replace("images/train", "train.txt"))
    with record_log() as log:
        assert len(open_training_files(data, tmp_path)) == 4
    assert any("1 of them are training images too" in line for line in log)


@pytest.mark.skipif("tile" not in DEFAULT_CFG_DICT, reason="Ultralytics 8.4.190 has no `colors:` entry")
def test_colors_entry_reaches_the_checkpoint(tmp_path):
    data, colors = write_dataset(tmp_path / "data", 4, val=2), ["#ff0000", "#00ff00", "#0000ff"]
    data.write_text(data.read_text() + yaml.safe_dump({"colors": colors}))
    assert YOLO(run_training(data, tmp_path).best).model.colors == colors


def write_coco_dataset(root, category_ids, format_name):
    """Write COCO's 2017 layout, with the image ids 100 to 103 in each split."""
    (root / "annotations").mkdir(parents=True)
    images = [{"id": id_, "file_name": format_name(id_), "width": 160, "height": 96} for id_ in range(100, 104)]
    annotation = {"category_id": category_ids[-1], "bbox": [10, 10, 50, 50], "area": 2500, "iscrowd": 0}
    document = {
        "images": images,
        "annotations": [annotation | {"id": image["id"], "image_id": image["id"]} for image in images],
        "categories": [{"id": id_, "name": f"class {id_}"} for id_ in category_ids],
    }
    for split in ("train2017", "val2017"):
        (root / split).mkdir()
        for image in images:
            Image.effect_noise((160, 96), 50).convert("RGB").save(root / split / image["file_name"])
        (root / f"annotations/instances_{split}.json").write_text(json.dumps(document))
    return root


@pytest.mark.parametrize(("category_ids", "is_official"), [([7, 20], False), ([1, 2], True)])
def test_save_json_has_the_ids_of_a_coco_file(tmp_path, category_ids, is_official):
    format_name = "{:012}.png".format if is_official else "frame_{}.png".format
    data = write_coco_dataset(tmp_path / "data", category_ids, format_name)
    settings = {"save_json": True, "conf": 1e-6, "max_det": 300}
    trainer = run_training(data, tmp_path, **settings)
    assert trainer.validator.is_coco == is_official
    YOLO(trainer.best).val(data=data / "annotations/instances_val2017.json", save_dir=tmp_path / "val", **settings)
    for directory in (trainer.save_dir, tmp_path / "val"):
        records = json.loads((directory / "predictions.json").read_text())
        assert {record["image_id"] for record in records} == {100, 101, 102, 103}
        assert {record["category_id"] for record in records} == set(category_ids)


def test_val_matches_classes_by_name(tmp_path):
    data = write_dataset(tmp_path / "data", 4, val=4)
    model, validators = YOLO(run_training(data, tmp_path).best), []
    model.add_callback("on_val_end", validators.append)
    reordered = data.with_name("reordered.yaml")
    reordered.write_text(yaml.safe_dump(yaml.safe_load(data.read_text()) | {"names": ["blue", "green", "red"]}))
    for source in (data, reordered):
        model.val(data=source, plots=False, project=str(tmp_path))
    classes, reordered_classes = (v.dataloader.dataset.dataset.labels.values.classes for v in validators)
    assert classes.tolist() == (2 - reordered_classes).tolist()


def test_single_cls_keeps_class_ids_beyond_the_names(tmp_path):
    data = write_dataset(tmp_path / "data", 7, val=7)
    data.write_text("train: images/train\nval: images/val\nnames: [item]\n")
    trainer = run_training(data, tmp_path, single_cls=True)
    model, validators = YOLO(trainer.best), []
    model.add_callback("on_val_end", validators.append)
    model.val(data=shutil.copy(data, data.with_name("copy.yaml")), plots=False, project=str(tmp_path))
    for loader in (trainer.train_loader, trainer.test_loader, validators[0].dataloader):
        assert [label["cls"].ravel().tolist() for label in loader.dataset.labels] == [[0] * n for n in OBJECT_COUNTS]


def test_ndjson_is_converted(datasets_directory, tmp_path, monkeypatch):
    """The conversion downloads images, so its result is a local dataset here."""
    converted = write_dataset(datasets_directory / "shapes", 4, val=2)
    converted.write_text(converted.read_text() + "complete: true\n")

    async def convert(source, **settings):
        assert (source, settings["fraction"]) == ("shapes.ndjson", 0.5)
        return converted

    monkeypatch.setattr("ultralytics.data.converter.convert_ndjson_to_yolo", convert)
    assert len(open_training_files("shapes.ndjson", tmp_path, fraction=0.5)) == 4
