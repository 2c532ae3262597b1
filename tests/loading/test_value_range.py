import json

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from oblong import Dataset, DatasetError, Loader, OptionError, open_dataset, read_image
from oblong.datasets import pixel_checks
from tests.synthetic_datasets import write_dataset


def write_images(directory, images, suffix=".png"):
    directory.mkdir(exist_ok=True)
    for index, pixels in enumerate(images):
        cv2.imwrite(str(directory / f"{index:02}{suffix}"), pixels)
    return open_dataset(directory)


def make_ramp(low, high, channels=1):
    return np.linspace(low, high, 32 * 64 * channels).round().astype(np.uint16).reshape(32, 64, channels)


def scale_reference(pixels, low, high, max_value=255):
    return np.rint(np.interp(pixels, [low, high], [0, max_value]))


def load_first_image(dataset, **options):
    return next(iter(Loader.for_evaluation(dataset, 64, 1, **options))).images[0].transpose(1, 2, 0)


@pytest.mark.parametrize(("suffix", "channels"), [(".png", 1), (".png", 3), (".tif", 1), (".tif", 3), (".pgm", 1)])
def test_value_range_scales_and_clips_16_bit_files(tmp_path, suffix, channels):
    pixels = make_ramp(6900, 8100, channels)
    dataset = write_images(tmp_path, [pixels[..., ::-1]], suffix)
    with pytest.raises(DatasetError, match=r"values from 6900 to 8100.* 6 of .*value_range=\(6900, 8100\)"):
        Loader(dataset)
    for dtype, max_value in (np.uint8, 255), (np.uint16, 65535):
        expected = scale_reference(pixels, 7000, 8001, max_value)
        options = {"value_range": (7000, 8001), "dtype": dtype}
        assert np.array_equal(read_image(dataset.paths[0], channels=channels, **options), expected)
        assert np.array_equal(load_first_image(dataset, **options), expected)


def test_value_range_leaves_8_bit_images_unchanged_and_warns(tmp_path, caplog):
    pixels = make_ramp(0, 255).astype(np.uint8)
    assert np.array_equal(load_first_image(write_images(tmp_path, [pixels]), value_range=(0, 4095)), pixels)
    assert "only to 16-bit images" in caplog.text


def test_value_range_that_misses_the_data_warns(tmp_path, caplog):
    Loader(write_images(tmp_path, [make_ramp(7000, 8000)]), value_range=(0, 4095))
    assert "values from 7000 to 8000" in caplog.text


@pytest.mark.parametrize("value_range", [4095, (1,), (5, 5), (9, 1), (-1, 9), (0, 65536), (0.5, 9), "09", (0, None)])
def test_invalid_value_range_is_refused(dataset, value_range):
    with pytest.raises(OptionError, match="value_range"):
        Loader(dataset, value_range=value_range)


def test_level_count_is_taken_over_the_whole_sample(tmp_path):
    Loader(write_images(tmp_path / "32", [make_ramp(0, 15 * 257), make_ramp(16 * 257, 31 * 257)]))
    with pytest.raises(DatasetError, match="only 31 of"):
        Loader(write_images(tmp_path / "31", [make_ramp(0, 15 * 257), make_ramp(16 * 257, 30 * 257)]))


def test_few_values_are_refused_only_if_they_lose_contrast():
    mask = np.eye(32, dtype=np.uint16)
    Loader(Dataset.from_memory([mask * 65535]))
    with pytest.raises(DatasetError, match="7000 to 8000"):
        Loader(Dataset.from_memory([mask * 1000 + 7000]))


def test_suggested_range_ignores_dead_pixels():
    pixels = make_ramp(7000, 8000)
    pixels[0, 0], pixels[-1, -1] = 0, 65535
    with pytest.raises(DatasetError, match=r"from 0 to 65535.*value_range=\(700\d, 799\d\)"):
        Loader(Dataset.from_memory([pixels]))


def test_low_range_data_loads_as_uint16_or_without_validation(tmp_path):
    dataset = write_images(tmp_path, [pixels := make_ramp(0, 1023)])
    assert np.array_equal(load_first_image(dataset, dtype=np.uint16), pixels)
    assert np.array_equal(load_first_image(dataset, validate_pixels=False), np.rint(pixels / 257))


def test_value_range_is_part_of_the_state_and_of_the_disk_cache_key(tmp_path):
    dataset = write_images(tmp_path, [pixels := make_ramp(0, 1023)])
    for high in 1023, 511, 1023:
        image = load_first_image(dataset, value_range=(0, high), cache="disk")
        assert np.array_equal(image, scale_reference(pixels, 0, high))
    state = json.loads(json.dumps(Loader(dataset, value_range=(0, 1023)).state_dict()))
    Loader(dataset, value_range=np.array([0, 1023])).load_state_dict(state)
    with pytest.raises(OptionError, match=r"value_range is \[0, 1023\]"):
        Loader(dataset, value_range=(0, 511)).load_state_dict(state)
    del state["identity"]["value_range"]  # as in a state from 0.1.0
    Loader(dataset, validate_pixels=False).load_state_dict(state)
    with pytest.raises(OptionError, match="value_range is None"):
        Loader(dataset, value_range=(0, 1023)).load_state_dict(state)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".bmp"])
def test_loader_start_decodes_no_8_bit_image_without_alpha(tmp_path, monkeypatch, suffix):
    dataset, decoded = open_dataset(write_dataset(tmp_path, 3, suffix=suffix)), []
    monkeypatch.setattr(pixel_checks, "decode_raw_image", lambda content, name: decoded.append(name))
    Loader(dataset)
    assert not decoded
    Loader(write_images(tmp_path / "16-bit", [make_ramp(0, 65535)]))
    assert len(decoded) == 1


def make_silhouette(color=0):
    pixels = np.full((32, 64, 4), color, np.uint8)
    pixels[..., 3] = 0
    pixels[8:24, 16:48, 3] = 255
    return pixels


@pytest.mark.parametrize("name", ["rgba.png", "la.png", "palette.png", "rgba.webp", "rgba.tif"])
def test_image_with_content_only_in_alpha_is_refused(tmp_path, name):
    image = Image.fromarray(make_silhouette(200))
    if name == "rgba.tif":
        tifffile.imwrite(tmp_path / name, np.asarray(image), photometric="rgb", extrasamples=["unassalpha"])
    else:
        image = {"la.png": image.convert("LA"), "palette.png": image.quantize(2)}.get(name, image)
        image.save(tmp_path / name, lossless=True, exact=True)
    for dataset in open_dataset(tmp_path), Dataset.from_memory([Image.open(tmp_path / name)]):
        with pytest.raises(DatasetError, match="only in its alpha channel"):
            Loader(dataset)


def test_alpha_is_accepted_with_visible_content_or_four_channels(tmp_path):
    visible = make_silhouette()
    visible[20:22, 30:32, 0] = 255
    Loader(write_images(tmp_path / "visible", [visible, np.full((32, 64, 4), 255, np.uint8)]))
    write_images(tmp_path / "alpha", [make_silhouette()])
    assert np.array_equal(load_first_image(open_dataset(tmp_path / "alpha", channels=4)), make_silhouette())


def test_value_range_that_misses_the_data_is_a_problem(tmp_path):
    dataset = write_images(tmp_path, [make_ramp(7000, 8000)])
    [problem] = pixel_checks.find_pixel_problems(dataset, (0, 4095))
    assert "with value_range=(0, 4095)" in problem.cause and "--value-range 7000,8000" in problem.action
    assert not list(pixel_checks.find_pixel_problems(dataset, (7000, 8000)))
