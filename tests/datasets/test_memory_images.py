import io
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from oblong import Augment, Dataset, DatasetError, Labels, Loader, OptionError, Recipe, open_dataset, read_image
from oblong.exporting.exporter import Exporter
from oblong.exporting.images import LetterboxConfig
from oblong.geometry.sizing import Sizing
from tests.synthetic_datasets import read_files, snapshot_batches, write_dataset

READERS = {
    "bytes": lambda path: path.read_bytes(),
    "array": read_image,
    "strided array": lambda path: np.asfortranarray(read_image(path)),
    "pil": Image.open,
    "mixed": lambda path: path if int(path.stem) % 2 else bytearray(path.read_bytes()),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return open_dataset(write_dataset(tmp_path_factory.mktemp("files"), 12, task="segment"))


def create_loader(dataset, **options):
    return Loader(dataset, 64, 4, augment=Augment(mixup=0.5), recipe=Recipe(), **options)


def encode_image(pixels, image_format, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("is_function", [False, True])
def test_memory_images_give_the_batches_of_their_files(files, kind, is_function):
    def get_image(index):
        return READERS[kind](files.paths[index])

    images = get_image if is_function else map(get_image, range(len(files)))
    dataset = Dataset.from_memory(images, list(files.labels), files.names)
    expected = snapshot_batches(create_loader(files))
    for cache in False, True, "disk", "disk":
        loader = create_loader(dataset, cache=cache, workers=2)
        assert snapshot_batches(loader) == expected
    assert loader.stats.decoded == 0
    rows = [7, 2, 2, 9]
    assert snapshot_batches(create_loader(dataset.subset(rows))) == snapshot_batches(create_loader(files.subset(rows)))


def test_function_with_sizes_is_called_on_demand_and_cached(files):
    calls = Counter()

    def get_image(index):
        calls[index] += 1
        return read_image(files.paths[index])

    dataset = Dataset.from_memory(get_image, sizes=files.sizes)
    assert calls == {0: 1}
    loader = Loader(dataset, 64, 4, validate_pixels=False)
    assert len([*loader, *loader]) == 6 and calls == Counter([0, *range(12)])
    with pytest.raises(DatasetError, match=r"<memory>.\d+: the image has width"):
        list(Loader(Dataset.from_memory(get_image, sizes=files.sizes + 1)))


def test_function_error_names_the_index():
    with pytest.raises(KeyError, match="index 1"):
        Dataset.from_memory({0: np.zeros((8, 8), np.uint8)}.__getitem__, image_classes=[0, 1])


def test_resume_continues_and_detects_reordered_images():
    images = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
    loader = create_loader(Dataset.from_memory(images))
    batches = iter(loader)
    next(batches)
    state, resumed = loader.state_dict(), create_loader(Dataset.from_memory(images.copy()))
    resumed.load_state_dict(state)
    assert snapshot_batches(resumed) == snapshot_batches(batches)
    with pytest.raises(OptionError, match="image contents"):
        create_loader(Dataset.from_memory(images[::-1])).load_state_dict(state)


def test_disk_cache_separates_datasets_that_differ_in_one_pixel():
    first = np.zeros((2, 32, 32, 3), np.uint8)
    second = first.copy()
    second[1, 0, 0] = 255
    pairs = [(x, Loader(Dataset.from_memory(x), 32, shuffle=False, cache="disk")) for x in (first, second)]
    for images, loader in pairs * 3:
        assert np.array_equal(next(iter(loader)).images, images.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied_as_for_a_file(tmp_path, image_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)
    (path := tmp_path / "image").write_bytes(encode_image(pixels, image_format, exif=exif, icc_profile=bytes(9000)))
    for image in path.read_bytes(), Image.open(path):
        dataset = Dataset.from_memory([image])
        assert dataset.sizes.tolist() == [[64, 32]]
        assert np.array_equal(next(iter(Loader(dataset, 64))).images[0].transpose(1, 2, 0), read_image(path))


def test_pil_modes_and_byte_orders_give_their_values():
    gray = np.random.default_rng(0).integers(0, 2, (32, 32), np.uint8) * np.uint8(255)
    image, wide = Image.fromarray(gray), gray * np.uint16(257)
    images = [image.convert(mode) for mode in ("1", "L", "LA", "P", "RGBA", "CMYK")]
    images += [Image.fromarray(wide), Image.fromarray(wide.astype(np.int32)), wide.astype(">u2"), gray]
    [batch] = Loader(dataset := Dataset.from_memory(images), 32)
    assert len(batch) == len(images) and not dataset.problems and (batch.images == gray).all()


def test_unusable_images_are_excluded_with_their_index_and_cause():
    pixels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    invalid_images = {
        "float32": pixels.astype(np.float32),
        r"(3, 32, 48)": pixels.transpose(2, 0, 1),
        "NoneType": None,
        "empty": b"",
        "truncated": encode_image(pixels, "JPEG")[:900],
        "corrupt": encode_image(pixels, "PNG")[:900],
    }
    labels = [Labels.of([[1, 1, 9, 9 + index]]) for index in range(7)]
    dataset = Dataset.from_memory([*invalid_images.values(), pixels], labels)
    assert [path.name for path in dataset.paths] == ["6"] and dataset.labels[0].boxes.tolist() == [[1, 1, 9, 15]]
    for index, (cause, problem) in enumerate(zip(invalid_images, dataset.problems, strict=True)):
        assert problem.file == f"<memory>/{index}" and cause in problem.cause


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (np.zeros((8, 8, 3), np.uint8), {}, "not one ndarray"),
        (b"bytes", {}, "not one bytes"),
        (Image.new("L", (8, 8)), {}, "not one Image"),
        (print, {}, "image count"),
        (print, {"sizes": [(8, 8)], "image_classes": [0, 1]}, "image_classes must have one entry"),
        ([b""], {"sizes": [(8, 8)]}, "only to images from a function"),
    ],
)
def test_invalid_arguments_are_refused(images, options, message):
    with pytest.raises(OptionError, match=message):
        Dataset.from_memory(images, **options)


@pytest.mark.parametrize("label_format", ["yolo", "coco"])
def test_export_of_memory_images_keeps_the_splits_apart(files, tmp_path, label_format):
    splits = {"train": files.subset(slice(3)), "val": files.subset(slice(3, 6))}
    memory_splits = {
        name: Dataset.from_memory(map(read_image, split.paths), list(split.labels), split.names)
        for name, split in splits.items()
    }
    exporter = Exporter(splits, tmp_path / "files", label_format, None, None, LetterboxConfig(Sizing(64), "linear", 0))
    exporter.write(False, lambda *_: None)
    replace(exporter, splits=memory_splits, output_directory=tmp_path / "memory").write(False, lambda *_: None)
    for split in splits:
        expected, actual = (read_files(tmp_path / name / "images" / split) for name in ("files", "memory"))
        assert [actual[f"{index}.png"] for index in range(3)] == [expected[name] for name in sorted(expected)]
    boxes = [open_dataset(tmp_path / name, "val").labels.values.boxes for name in ("files", "memory")]
    assert np.array_equal(*boxes)


def test_image_classes_reach_the_batch_and_follow_a_flip():
    image = np.zeros((32, 32), np.uint8)
    image[:, :16] = 255
    dataset = Dataset.from_memory([image, image[:, ::-1]] * 16, names=["left", "right"], image_classes=[0, 1] * 16)
    [batch] = Loader(dataset, 32, 32)
    assert np.array_equal(batch.image_classes, batch.indices % 2)
    [batch] = Loader(dataset, 32, 32, augment=Augment(mosaic=0, scale=0, translate=0))
    assert np.array_equal(batch.image_classes, batch.images[:, 0, 16, -1] > 0)
    assert (batch.image_classes != batch.indices % 2).any()


def test_mixing_is_refused_only_without_object_labels(files):
    classified = replace(files, image_classes=np.zeros(len(files), np.int64))
    assert next(iter(create_loader(classified))).image_classes.tolist() == [0] * 4
    assert next(iter(create_loader(files))).image_classes is None
    classified = replace(classified, labels=[Labels.of()] * len(files))
    for augment, fix in (Augment(), "mosaic=0"), (Augment(mosaic=0, mixup=0.1, cutmix=1), "mixup=0, cutmix=0"):
        with pytest.raises(OptionError, match=f"only image classes.*{fix}"):
            Loader(classified, augment=augment)
