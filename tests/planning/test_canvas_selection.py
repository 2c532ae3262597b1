import numpy as np
import pytest

from oblong import Plan
from oblong.planning.canvas_selection import CanvasSelection, select_canvases

STEP_PIXELS = 16 * 640 * 640
MIXED_SIZES = [(480, 640)] * 320 + [(640, 480)] * 160


def select(sizes, mosaic_epochs, other_epochs, shape_cost, **options):
    return select_canvases(
        lambda count: Plan(sizes, max_shapes=count, **options), mosaic_epochs, other_epochs, shape_cost
    )


@pytest.mark.parametrize(("epochs", "expected_count"), [(1, 1), (13, 1), (14, 2), (300, 2)])
def test_second_canvas_is_added_once_it_saves_its_cost(epochs, expected_count):
    # Two canvases save a quarter of 30 square steps in each epoch, and cost one more shape of 100 steps.
    assert select(MIXED_SIZES, 0, epochs, 100 * STEP_PIXELS) == CanvasSelection(expected_count, None)


def test_short_batch_counts_as_a_shape():
    # 5 squares make a short batch, which is a second shape on any canvas. 16 squares fill a batch.
    assert select([(480, 640)] * 320 + [(640, 640)] * 5, 0, 1, 100 * STEP_PIXELS).max_shapes == 2
    assert select([(480, 640)] * 320 + [(640, 640)] * 16, 0, 1, 100 * STEP_PIXELS).max_shapes == 1


def test_mosaic_canvas_has_the_typical_area_and_the_commoner_orientation():
    sizes = [(160, 640)] * 32 + [(480, 640)] * 64 + [(640, 480)] * 96 + [(640, 640)] * 48
    assert select(sizes, 90, 10, 100 * STEP_PIXELS).mosaic_canvas == (640, 480)
    assert select(sizes, 90, 10, 0) == CanvasSelection(4, None)  # without a warm-up cost, it would save nothing


@pytest.mark.parametrize("seed", range(5))
def test_selection_without_mosaic_has_the_lowest_cost(seed):
    rng = np.random.default_rng(seed)
    sizes, world_size = rng.integers(200, 900, (int(rng.integers(50, 600)), 2)), int(rng.integers(1, 4))
    shape_cost = STEP_PIXELS * 10 ** rng.uniform(-1, 2)
    plans = {count: Plan(sizes, max_shapes=count, world_size=world_size) for count in range(1, 9)}
    costs = {
        count: 20 * plan.pixels / world_size + shape_cost * len(plan.batch_shapes) for count, plan in plans.items()
    }
    assert costs[select(sizes, 0, 20, shape_cost, world_size=world_size).max_shapes] == min(costs.values())
