import numpy as np
import pytest

from oblong.geometry.ragged import Ragged
from oblong.planning.crop_plan import CropPlan
from oblong.planning.partner_pool import MAX_POOL_BYTES


def generate_boxes(rng, sizes, counts):
    corners = [rng.random((count, 2)) * (size[::-1] - 20) for size, count in zip(sizes, counts, strict=True)]
    return Ragged.from_rows([np.hstack([xy, xy + 20]) for xy in corners], np.zeros((0, 4)))


@pytest.mark.parametrize("seed", range(12))
def test_crop_plan_invariants(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(700, 6000, (rng.integers(20, 300), 2))
    boxes = generate_boxes(rng, sizes, rng.choice([0, 1, 5, 200], len(sizes)))
    world_size, batch_size = int(rng.choice([1, 2, 5])), int(rng.integers(2, 20))
    plan = CropPlan(sizes, boxes, 640, None, batch_size, world_size=world_size, seed=seed)
    epochs = [plan.epoch(3, rank) for rank in range(world_size)]
    indices = np.concatenate([steps.batches.values for steps in epochs])
    assert np.array_equal(np.bincount(indices), plan.canvas_counts)
    assert sum(len(steps.image_order) for steps in epochs) < len(sizes) + world_size  # ranks share only boundaries
    assert list(plan.epoch(3, 0)) == list(epochs[0]) != list(plan.epoch(4, 0))
    for steps in epochs:
        assert len(steps) == len(plan) and (np.diff(steps.pool_bounds, axis=0) >= 0).all()
        for step, (start, stop) in zip(steps, steps.pool_bounds, strict=True):
            pool = steps.image_order[start:stop]
            assert [(len(step.indices), *step.canvas)] == plan.batch_shapes == [(batch_size, 640, 640)]
            assert np.isin(step.indices, pool).all()
            assert 3 * sizes[pool].prod(1).sum() < 2 * MAX_POOL_BYTES


def test_canvas_count_rises_with_the_object_count():
    sizes = np.tile([3200, 6400], (4, 1))
    plan = CropPlan(sizes, generate_boxes(np.random.default_rng(0), sizes, [0, 3, 30, 3000]), 640, batch_size=1)
    assert plan.canvas_counts[:2].tolist() == [5, 8] and (np.diff(plan.canvas_counts) > 0).all()
    assert plan.background_fractions[[0, 3]].tolist() == [1, 0.1]


def test_crop_is_rounded_to_the_stride_and_limited_to_the_images():
    sizes, boxes = np.array([[300, 4000]]), Ragged.from_rows([np.zeros((0, 4))], np.zeros((0, 4)))
    assert CropPlan(sizes, boxes, 630).crop == (320, 640)
    assert CropPlan(sizes, boxes, (400, 630)).crop == (416, 640)
    assert CropPlan(sizes, boxes, 640, 2000).resized_sizes.tolist() == [[150, 2000]]
    assert CropPlan(sizes, boxes, 640, source_scale=2).resized_sizes.tolist() == [[600, 8000]]
