import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as PolygonPath

from oblong import Labels, OptionError, Placement, Sizing, letterbox
from oblong.geometry.boxes import compute_oriented_corners

sides = st.integers(1, 9000)
IDENTITY = Placement.letterbox((100, 100), (100, 100), (100, 100))


def make_placement(height, width, size):
    return Placement.letterbox((height, width), *Sizing(size).compute_sizes(height, width))


@given(sides, sides, st.integers(1, 2000), st.integers(0, 99))
def test_placement_boxes_and_points_round_trip(height, width, size, seed):
    placement = make_placement(height, width, size)
    points = np.sort(np.random.default_rng(seed).random((5, 2, 2)), 1) * (width, height)
    boxes = points.reshape(5, 4).astype(np.float32)
    assert np.abs(placement.inverse.points(placement.points(points)) - points).max() < 1e-3
    assert np.abs(placement.inverse.boxes(placement.boxes(boxes)) - boxes).max() < 1e-3


@given(sides, sides, st.integers(1, 2000), st.sampled_from(["long", "short", "area"]), st.sampled_from(["pad", "crop"]))
def test_sizing_scalar_and_array_results_match(height, width, size, rule, fit):
    sizing = Sizing(size, rule=rule, fit=fit)
    assert [tuple(row[0]) for row in sizing.compute_size_arrays(np.array([[height, width]]))] == list(
        sizing.compute_sizes(height, width)
    )


def test_placement_boxes_keep_extra_columns_and_clip():
    inverse = make_placement(100, 200, 100).inverse
    predictions = [[-5, 0, 60, 30, 0.9, 3]]
    assert np.allclose(inverse.boxes(predictions), [[-38, -14, 92, 46, 0.9, 3]])
    assert np.allclose(inverse.boxes(predictions, clip=True), [[0, 0, 92, 46, 0.9, 3]])
    assert inverse.boxes([]).shape == (0, 4)
    with pytest.raises(OptionError, match="shape"):
        inverse.boxes([[1, 2, 3]])


def test_placement_json_round_trip():
    placement = make_placement(321, 481, 414)
    assert Placement.from_matrix(**json.loads(json.dumps(asdict(placement)))) == placement


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_placement_masks_low_resolution_with_fractional_padding(dtype):
    placement = make_placement(360, 640, 640)
    coarse = np.zeros((2, 48, 80), dtype)
    coarse[:, 10:20, 5:15] = 1
    rows, columns = np.nonzero(placement.inverse.masks(coarse)[1] > 0.5)
    assert (rows.min(), rows.max() + 1, columns.min(), columns.max() + 1) == (68, 148, 40, 120)
    assert placement.inverse.masks(coarse).dtype == dtype


def test_placement_masks_match_letterbox():
    mask = np.random.default_rng(0).integers(0, 200, (37, 91), np.uint8)
    canvas, placement = letterbox(mask, 182, interpolation="nearest", fill=255)
    assert np.array_equal(placement.masks(mask, fill=255), canvas)
    assert np.array_equal(placement.inverse.masks(canvas), mask)
    float_mask = mask.astype(np.float32)
    assert np.allclose(placement.masks(float_mask), letterbox(float_mask, 182, fill=0)[0], atol=0.01)


@given(st.integers(0, 999))
def test_rle_tracing_is_exact(seed):
    masks = np.random.default_rng(seed).random((2, 12, 17)) < 0.7
    assert np.array_equal(Labels.of(masks=masks).masks((12, 17)), masks)


@given(st.integers(0, 999))
def test_polygon_clipping_matches_point_in_polygon(seed):
    rng = np.random.default_rng(seed)
    vertices = rng.uniform(10, 70, 9) * np.exp(2j * np.pi * (np.arange(9) + rng.random(9)) / 9)
    polygon = np.column_stack([vertices.real, vertices.imag]) + 100
    rotation = np.exp(2j * np.pi * rng.random())
    matrix = np.array([[rotation.real, -rotation.imag, 0], [rotation.imag, rotation.real, 0], [0, 0, 1]])
    matrix[:2, 2] = rng.uniform(5, 45, 2) - matrix[:2, :2] @ (100, 100)
    placement = Placement.from_matrix(matrix, (200, 200), (50, 50))
    labels = placement.labels(Labels.of(polygons=[[polygon]]))
    centers = np.stack(np.mgrid[:50, :50][::-1], -1).reshape(-1, 2) + 0.5
    inside = PolygonPath(placement.points(polygon)).contains_points(centers).reshape(50, 50)
    assert (labels.masks((50, 50))[0] != inside).sum() <= 1
    edge_points = placement.points(np.linspace(polygon, np.roll(polygon, 1, 0), 2000)).reshape(-1, 2)
    canvas = np.array([[0, 0], [50, 0], [0, 50], [50, 50]])
    visible_points = np.vstack(
        [
            edge_points[((edge_points >= 0) & (edge_points <= 50)).all(1)],
            canvas[PolygonPath(placement.points(polygon)).contains_points(canvas)],
        ]
    )
    assert np.allclose(labels.boxes[0], [*visible_points.min(0), *visible_points.max(0)], atol=0.1)


def test_polygon_clipping_concave_shape_has_tight_box():
    hook = [[20, 20], [-30, 20], [-30, -30], [60, -30], [60, -20], [-20, -20], [-20, 10], [20, 10]]
    assert IDENTITY.labels(Labels.of(polygons=[[hook]])).boxes.tolist() == [[0, 10, 20, 20]]


def test_keypoints_swap_on_flip_and_clear_outside():
    labels = Labels.of([[0, 0, 90, 90]], keypoints=[[[10, 5, 2], [30, 5, 1], [80, 5, 2]]])
    mirror = Placement.from_matrix([[-1, 0, 50], [0, 1, 0], [0, 0, 1]], (100, 100), (100, 50))
    assert mirror.labels(labels, flip_index=(1, 0, 2)).keypoints.tolist() == [[[20, 5, 1], [40, 5, 2], [0, 0, 0]]]


@pytest.mark.parametrize("angle", [-0.7, 0.0, 0.4, 1.5, 2.3])
def test_oriented_box_keeps_angle_when_clipped(angle):
    box = [50, 50, 60, 20, angle]
    labels = Labels.of(polygons=compute_oriented_corners(box)[None])
    assert np.allclose(labels.oriented_boxes(), [box], atol=1e-3)
    crop = Placement.letterbox((100, 100), (100, 100), (45, 100), center=False)
    assert np.sin(
        2 * (crop.labels(replace(labels, angles=np.float32([angle]))).oriented_boxes()[0, 4] - angle)
    ) == pytest.approx(0, abs=1e-4)


def test_labels_concatenate_mixed_columns():
    concatenated = Labels.concatenate(
        [Labels.of([[0, 0, 2, 2]], [1]), Labels.of(classes=[2], polygons=[[[1, 1, 5, 1, 5, 4]]])]
    )
    assert concatenated.boxes.tolist() == [[0, 0, 2, 2], [1, 1, 5, 4]]
    assert [len(parts) for parts in concatenated.polygons] == [0, 1]
    assert concatenated.masks((6, 6))[0].sum() == 4
    with pytest.raises(OptionError, match="2 boxes but 1"):
        Labels.of(concatenated.boxes, [1])


def test_two_value_keypoint_at_origin_is_missing():
    labels = Labels.of([[0, 0, 9, 9]], keypoints=[[[0, 0], [0, 4], [3, 0]]])
    assert labels.keypoints.tolist() == [[[0, 0, 0], [0, 4, 2], [3, 0, 2]]]
