import sys

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import oblong
from oblong import DatasetError, read_image

IMAGE = cv2.resize(np.random.default_rng(0).integers(0, 256, (3, 5, 3), np.uint8), (50, 30))
IMAGE_16_BIT = np.random.default_rng(0).integers(0, 65536, (30, 50, 5), np.uint16)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations_agree_with_pillow_in_the_scan_and_the_pixels(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(IMAGE).save(path, exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image), float)
    assert expected.shape[:2] == ((50, 30) if orientation > 4 else (30, 50))
    assert oblong.open_dataset(path).sizes.tolist() == [list(expected.shape[:2])]
    assert np.abs(read_image(path) - expected).mean() < 1


@pytest.mark.parametrize("case", ["L.jpg", "CMYK.jpg", "P.png", "LA.png", "RGBA.png", "1.png", "P.bmp", "CMYK.tif"])
def test_modes_agree_with_pillow(tmp_path, case):
    Image.fromarray(IMAGE).convert(case.partition(".")[0]).save(tmp_path / case)
    with Image.open(tmp_path / case) as image:
        assert np.abs(read_image(tmp_path / case) - np.asarray(image.convert("RGB"), float)).mean() < 2


@pytest.mark.parametrize(
    ("name", "channels", "write"),
    [
        ("gray.png", 1, cv2.imwrite),
        ("color.png", 3, lambda path, pixels: cv2.imwrite(path, pixels[..., ::-1])),
        ("lzw.tif", 3, lambda path, pixels: cv2.imwrite(path, pixels[..., ::-1])),
        ("pages.tif", 5, lambda path, pixels: cv2.imwritemulti(path, cv2.split(pixels))),
        ("samples.tif", 5, lambda path, pixels: tifffile.imwrite(path, pixels, planarconfig="contig")),
    ],
)
def test_16_bits_and_any_channels_reach_the_batch(tmp_path, name, channels, write):
    pixels = np.ascontiguousarray(IMAGE_16_BIT[..., :channels])
    write(tmp_path / name, pixels)
    dataset = oblong.open_dataset(tmp_path)
    assert dataset.channels == channels
    for dtype, expected in (np.uint16, pixels), (np.uint8, np.rint(pixels / 257)):
        [batch] = oblong.Loader(dataset, (30, 50), dtype=dtype)
        np.testing.assert_array_equal(batch.images[0].transpose(1, 2, 0), expected)


def test_jpeg_without_end_marker_is_read_and_truncated_one_is_refused(tmp_path):
    original_bytes = cv2.imencode(".jpg", cv2.resize(IMAGE, (500, 300)))[1].tobytes()
    for name, content in {
        "complete": original_bytes,
        "unmarked": original_bytes[:-2],
        "truncated": original_bytes[: len(original_bytes) // 2],
    }.items():
        (tmp_path / f"{name}.jpg").write_bytes(content)
    np.testing.assert_array_equal(read_image(tmp_path / "unmarked.jpg"), read_image(tmp_path / "complete.jpg"))
    assert [path.stem for path in oblong.open_dataset(tmp_path).paths] == ["complete", "unmarked"]
    with pytest.raises(DatasetError, match=r"truncated\.jpg"):
        read_image(tmp_path / "truncated.jpg")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_heic_is_read_upright(tmp_path, orientation):
    pillow_heif = pytest.importorskip("pillow_heif")
    image, path = Image.fromarray(cv2.resize(IMAGE, (100, 60))), tmp_path / "photo.HEIC"
    image.getexif()[0x0112] = orientation
    pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save(path, quality=95, exif=image.getexif().tobytes())
    expected = np.asarray(ImageOps.exif_transpose(image), float)
    assert oblong.open_dataset(tmp_path).sizes.tolist() == [list(expected.shape[:2])]
    assert np.abs(read_image(path) - expected).mean() < 4


def test_heic_without_the_extra_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    with pytest.raises(DatasetError, match=r"\.\[heic\]"):
        read_image(tmp_path / "a.heic")


@pytest.mark.parametrize("is_progressive", [0, 1])
@pytest.mark.parametrize("sampling", ["411", "420", "422", "440", "444"])
def test_jpeg_pixels_equal_opencv(tmp_path, sampling, is_progressive):
    path, factor = tmp_path / "a.jpg", getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
    cv2.imwrite(
        str(path), IMAGE, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor, cv2.IMWRITE_JPEG_PROGRESSIVE, is_progressive]
    )
    assert np.array_equal(read_image(path), cv2.imread(str(path), cv2.IMREAD_COLOR_RGB))
