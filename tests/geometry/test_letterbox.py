import cv2
import numpy as np
import pytest
from PIL import Image
from ultralytics.data.augment import LetterBox

from oblong import OptionError, letterbox, letterbox_batch


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def test_letterbox_long_side_square_and_fixed_sizes():
    image = make_noise(321, 481, 3)
    for options, shape in (({}, (288, 416)), ({"square": True}, (414, 414))):
        canvas, placement = letterbox(image, 414, **options)
        assert (canvas.shape, placement.content) == ((*shape, 3), (276, 414))
    canvas, placement = letterbox(image, (384, 640))
    assert (canvas.shape, placement.content_box) == ((384, 640, 3), (32, 0, 607, 384))


def test_letterbox_odd_padding_goes_to_bottom():
    canvas, placement = letterbox(np.zeros((1571, 3775), np.uint8), 1280, square=True)
    assert placement.content_box == (0, 373, 1280, 906)
    assert canvas[:, 0].tolist() == [114] * 373 + [0] * 533 + [114] * 374


@pytest.mark.parametrize(("shape", "expected"), [((2, 5000), (32, 640)), ((5000, 2), (640, 32)), ((1, 1), (640, 640))])
def test_letterbox_thin_image_keeps_one_pixel(shape, expected):
    canvas, placement = letterbox(np.zeros((*shape, 3), np.uint8), 640)
    assert canvas.shape[:2] == expected
    assert (canvas[..., 0] == 0).sum() == np.prod(placement.content) >= 640


def test_letterbox_matches_ultralytics():
    rng, large_image = np.random.default_rng(0), make_noise(900, 900, 3)
    for _ in range(300):
        image = large_image[: rng.integers(1, 900), : rng.integers(1, 900)]
        size, fixed = int(rng.choice([160, 320, 640])), tuple(rng.integers(20, 400, 2).tolist())
        assert np.array_equal(letterbox(image, size)[0], LetterBox(size, auto=True)(image=image))
        assert np.array_equal(letterbox(image, size, square=True)[0], LetterBox(size)(image=image))
        expected = LetterBox(fixed, scaleup=False, center=False)(image=image)
        assert np.array_equal(letterbox(image, fixed, upscale=False, center=False)[0], expected)


@pytest.mark.parametrize("interpolation", ["linear", "area", "nearest"])
@pytest.mark.parametrize("channels", [(), (1,), (3,), (4,), (7,), (600,)])
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("u1", 114), ("u2", 29298), (">u2", 29298), ("f2", 114 / 255), ("f4", 114 / 255), ("f8", 114 / 255)],
)
def test_letterbox_supports_all_dtypes_and_channel_counts(dtype, fill, channels, interpolation):
    image = make_noise(30, 77, *channels).astype(dtype)
    canvas, placement = letterbox(image, 64, interpolation=interpolation)
    assert canvas.shape == (32, 64, *channels)
    assert canvas.dtype == np.dtype(dtype).newbyteorder("=")
    assert (canvas[0] == canvas.dtype.type(fill)).all()
    flag = {"linear": cv2.INTER_LINEAR, "area": cv2.INTER_AREA, "nearest": cv2.INTER_NEAREST_EXACT}[interpolation]
    expected = cv2.resize(np.atleast_3d(image)[..., -1].astype(np.float32), (64, 25), interpolation=flag)
    assert (
        np.abs(np.atleast_3d(canvas)[placement.content_box[1] : placement.content_box[3], :, -1] - expected).max() <= 1
    )


def test_letterbox_result_does_not_share_memory():
    image = make_noise(64, 64, 3)
    assert not np.shares_memory(letterbox(image, 64)[0], image)


@pytest.mark.parametrize(
    ("mode", "result", "fill", "corner"),
    [
        ("RGB", "RGB", (1, 2, 3), (1, 2, 3)),
        ("RGBA", "RGBA", None, (114, 114, 114, 255)),
        ("RGBA", "RGBA", (1, 2, 3, 0), (1, 2, 3, 0)),
        ("LA", "LA", 9, (9, 255)),
        ("L", "L", None, 114),
        ("1", "L", None, 114),
        ("P", "RGB", None, (114, 114, 114)),
        ("I;16", "I;16", None, 29298),
        ("I", "I", 70000, 70000),
        ("F", "F", 0.5, 0.5),
    ],
)
def test_letterbox_pil_input_returns_pil_image(mode, result, fill, corner):
    canvas, _ = letterbox(Image.fromarray(make_noise(30, 77)).convert(mode), 64, fill=fill)
    assert (canvas.mode, canvas.size, canvas.getpixel((0, 0))) == (result, (64, 32), corner)


def test_letterbox_pil_applies_exif_orientation():
    image = Image.fromarray(make_noise(30, 60, 3))
    image.getexif()[0x0112] = 6
    assert np.array_equal(letterbox(image, 64)[0], letterbox(np.rot90(np.asarray(image), -1), 64)[0])


def test_letterbox_crop_and_stretch_have_no_padding():
    image = make_noise(40, 100, 3)
    canvas, placement = letterbox(image, (40, 50), fit="crop")
    assert np.array_equal(canvas, image[:, 25:75])
    assert placement.points([25, 0]).tolist() == [0, 0]
    assert np.array_equal(letterbox(image, (64, 64), fit="stretch")[0], cv2.resize(image, (64, 64)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size"),
        ({"size": 64.5}, "size"),
        ({"size": (1, 2, 3)}, "height, width"),
        ({"size": 10**6}, "32000"),
        ({"stride": 0}, "stride"),
        ({"fill": 300}, "255"),
        ({"fill": (1, 2)}, "3 channels"),
        ({"fit": "zoom"}, "'crop'"),
        ({"interpolation": "cubic"}, "'linear'"),
        ({"size": (32, 64), "square": True}, "square"),
        ({"image": np.zeros((0, 4), np.uint8)}, "one pixel"),
        ({"image": np.zeros((4, 4), np.int64)}, "uint8"),
        ({"image": "photo.jpg"}, "NumPy array"),
    ],
)
def test_letterbox_invalid_argument_is_named(options, message):
    with pytest.raises(OptionError, match=message):
        letterbox(**{"image": make_noise(8, 8, 3)} | options)


@pytest.mark.parametrize("workers", [0, 2])
def test_letterbox_batch_equals_single_calls(workers):
    frames = [make_noise(360, 640, 3, seed=seed) for seed in range(5)]
    singles = np.stack([letterbox(frame, 640)[0] for frame in frames]).transpose(0, 3, 1, 2)
    batch, placements = letterbox_batch(frames, 640, workers=workers)
    assert np.array_equal(batch, singles)
    assert placements == [letterbox(frames[0], 640)[1]] * 5
    out = np.empty(singles.shape, np.float32)
    assert letterbox_batch(frames, 640, out=out, swap_channels=True, workers=workers)[0] is out
    assert np.array_equal(out, singles[:, ::-1] / np.float32(255))
    mean, std = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.4])
    half = letterbox_batch(frames, 640, dtype=np.float16, mean=mean, std=std, workers=workers)[0]
    assert np.allclose(half, (singles / 255 - mean[:, None, None]) / std[:, None, None], atol=5e-3)


def test_letterbox_batch_mixed_shapes_use_smallest_canvas():
    batch, placements = letterbox_batch([make_noise(20, 64), make_noise(50, 64)], 64)
    assert batch.shape == (2, 1, 64, 64)
    assert [placement.content_box for placement in placements] == [(0, 22, 64, 42), (0, 7, 64, 57)]


@pytest.mark.parametrize(
    "options",
    [
        {"frames": []},
        {"out": np.empty((1, 3, 8, 8), np.uint8)},
        {"mean": 0.5},
        {"dtype": np.int32},
        {"dtype": "f4", "std": 0},
    ],
)
def test_letterbox_batch_invalid_argument_raises(options):
    with pytest.raises(OptionError):
        letterbox_batch(**{"frames": [make_noise(8, 8, 3)], "size": 32} | options)


@pytest.mark.parametrize("factor", range(2, 10))
def test_letterbox_integer_factor_matches_opencv_linear(factor):
    rng = np.random.default_rng(factor)
    for height, width in [(360, 640), *rng.integers(1, 300, (20, 2)).tolist()]:
        image = rng.integers(0, 256, (height * factor, width * factor, 3), np.uint8)
        assert np.array_equal(letterbox(image, (height, width))[0], cv2.resize(image, (width, height)))
