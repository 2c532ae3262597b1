import cv2
import numpy as np
import pytest

from oblong import read_image

RAMP = np.tile(np.arange(1000, 1256, dtype=np.uint16), (64, 1))


@pytest.fixture
def thermal_directory(tmp_path):
    (directory := tmp_path / "thermal").mkdir()
    cv2.imwrite(str(directory / "a.png"), RAMP)
    return directory


def test_check_reports_a_low_range_until_it_is_given(command, thermal_directory):
    output = " ".join(command("check", thermal_directory, status=1).out.split())
    assert "from 1000 to 1255" in output and "--value-range 1000,1255" in output
    assert "No problems" in command("check", thermal_directory, "--value-range", "1000,1255").out
    assert "LOW,HIGH" in command("check", thermal_directory, "--value-range", "1255", status=2).err


def test_check_lists_every_alpha_only_image_with_decode(command, tmp_path):
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[2:6, 2:6, 3] = 255
    for index in range(40):
        cv2.imwrite(str(tmp_path / f"{index}.png"), pixels)
    assert "content only in alpha (32)" in command("check", tmp_path, status=1).out
    assert "content only in alpha (40)" in command("check", tmp_path, "--decode", status=1).out


def test_letterbox_scales_keeps_or_refuses_low_range_data(command, thermal_directory, tmp_path):
    args = "letterbox", thermal_directory, "--size", 256, "--out"
    command(*args, tmp_path / "scaled", "--value-range", "1000,1255")
    assert np.array_equal(cv2.imread(str(tmp_path / "scaled/a.png"), cv2.IMREAD_UNCHANGED), RAMP - 1000)
    command(*args, tmp_path / "kept")
    assert np.array_equal(read_image(tmp_path / "kept/a.png", channels=1, dtype=np.uint16)[..., 0], RAMP)
    assert "1255" in command(*args, tmp_path / "jpeg", "--format", "jpg", status=2).err
    assert not (tmp_path / "jpeg").exists()
    command(*args, tmp_path / "jpeg", "--format", "jpg", "--value-range", "1000,1255")
    assert np.allclose(read_image(tmp_path / "jpeg/a.jpg", channels=1)[..., 0], RAMP - 1000, atol=2)


def test_preview_draws_the_scaled_images(command, thermal_directory, tmp_path):
    args = "preview", thermal_directory, "--size", 256, "--compare", "--out", tmp_path / "figure.png"
    assert "1255" in command(*args, status=2).err
    dark_fractions = []
    for value_range in "1000,1255", "0,65535":
        command(*args, "--value-range", value_range)
        dark_fractions.append((read_image(tmp_path / "figure.png") < 8).all(axis=2).mean())
    assert dark_fractions[0] < dark_fractions[1] / 5
