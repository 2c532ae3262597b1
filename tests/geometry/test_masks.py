import tracemalloc

import numpy as np
import pytest
from matplotlib.path import Path as PolygonPath

from oblong import Labels
from oblong.geometry import rle


@pytest.mark.parametrize("seed", range(40))
def test_rle_tracing_is_exact_at_any_position(seed):
    rng = np.random.default_rng(seed)
    masks = np.zeros((8, *rng.integers(1, 90, 2)), bool)
    for mask in masks[2:]:
        (top, bottom), (left, right) = (np.sort(rng.integers(-9, side + 9, 2)).clip(0) for side in mask.shape)
        mask[top:bottom, left:right] = rng.random(mask[top:bottom, left:right].shape) < rng.choice([0.3, 0.9, 1])
    masks[1] = True
    assert np.array_equal(Labels.of(masks=masks).masks(masks.shape[1:]), masks)


def test_rle_tracing_is_exact_with_thousands_of_holes():
    mask = np.random.default_rng(0).random((1, 700, 700)) < 0.9
    mask[:, ::2, [0, -1]] = False  # many vertices on the outer contour
    assert np.array_equal(Labels.of(masks=mask).masks((700, 700)), mask)


def test_rle_tracing_decodes_only_the_bounding_box_and_only_once(monkeypatch):
    mask = np.zeros((1, 3000, 4000), bool)
    mask[0, 1234:1290, 2345:2400] = True
    labels = Labels.of([[2345, 1234, 2400, 1290]], masks=mask)
    tracemalloc.start()
    first = labels.get_polygons()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < mask.size / 10
    expected = {(2345, 1234), (2400, 1234), (2400, 1290), (2345, 1290)}
    assert set(map(tuple, first[0][0].tolist())) == expected

    first[0][0][:] = 0  # a caller's change must not reach the cache
    monkeypatch.delattr(rle, "_trace_contours")
    assert set(map(tuple, labels[[0]].get_polygons()[0][0].tolist())) == expected


def test_rle_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(rle, "_MAX_CACHE_BYTES", 5000)
    masks = np.random.default_rng(1).random((60, 9, 9)) < 0.8
    assert np.array_equal(Labels.of(masks=masks).masks((9, 9)), masks)
    assert len(rle._POLYGON_CACHE._entries) <= 11


@pytest.mark.parametrize("vertex_count", [40, 160, 3000])
def test_masks_of_jagged_polygon_match_point_in_polygon(vertex_count):
    radii = np.random.default_rng(vertex_count).uniform(5, 48, vertex_count)
    vertices = radii * np.exp(2j * np.pi * np.arange(vertex_count) / vertex_count)
    labels = Labels.of(polygons=[[np.column_stack([vertices.real, vertices.imag]) + 50]])
    centers = np.stack(np.mgrid[:100, :100][::-1], -1).reshape(-1, 2) + 0.5
    expected = PolygonPath(labels.polygons[0][0]).contains_points(centers).reshape(100, 100)
    assert np.array_equal(labels.masks((100, 100))[0], expected)
