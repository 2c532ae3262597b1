import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oblong import OptionError, Plan, letterbox


def make_random_sizes(count, seed=0):
    return np.random.default_rng(seed).integers(20, 2000, (count, 2))


@st.composite
def datasets(draw):
    count = draw(st.integers(1, 40) | st.integers(1, 5000))
    shapes = make_random_sizes(draw(st.sampled_from([1, 3, count])), draw(st.integers(0, 99)))
    return shapes[np.arange(count) % len(shapes)]


def get_rank_steps(plan, epoch=0):
    return [plan.epoch(epoch, rank) for rank in range(plan.world_size)]


def compute_resized_sizes(sizes, size=640):
    return np.maximum(np.round(sizes * (size / sizes.max(1, keepdims=True))), 1)


def measure_padding(plan, resized_sizes):
    pixels = sum(
        len(step.indices) * step.canvas[0] * step.canvas[1] for steps in get_rank_steps(plan) for step in steps
    )
    return 1 - resized_sizes.prod(1).sum() / pixels


def load_real_sizes(shared, name):
    return np.loadtxt(shared / f"data/sizes/{name}.csv", int, delimiter=",", skiprows=1)[:, ::-1]


@settings(max_examples=120)
@given(datasets(), st.integers(1, 20), st.sampled_from([1, 1, 2, 3, 8, 64, 1024]), st.integers(1, 9))
def test_plan_invariants(sizes, batch_size, world_size, max_shapes):
    steps = -(-len(sizes) // (batch_size * world_size))
    options = {"batch_size": batch_size, "world_size": world_size, "max_shapes": max_shapes}
    if len(sizes) < steps * world_size:
        with pytest.raises(OptionError, match="too few"):
            Plan(sizes, **options)
        return
    plan, resized_sizes = Plan(sizes, **options), compute_resized_sizes(sizes)
    ranks = get_rank_steps(plan, 3)
    assert {len(rank) for rank in ranks} == {len(plan)} == {steps}
    assert sorted(np.concatenate([rank.batches.values for rank in ranks])) == list(range(len(sizes)))
    shapes = set()
    for rank_steps in zip(*ranks, strict=True):
        (canvas,) = {step.canvas for step in rank_steps}
        assert canvas[0] % 32 == canvas[1] % 32 == 0
        assert all(1 <= len(step.indices) <= batch_size for step in rank_steps)
        assert (resized_sizes[np.concatenate([step.indices for step in rank_steps])] <= canvas).all()
        shapes |= {(len(step.indices), *canvas) for step in rank_steps}
    assert shapes == set(plan.batch_shapes)
    assert {shape[1:] for shape in shapes} == set(plan.canvases)
    assert len(plan.canvases) <= max_shapes
    assert plan.padding == pytest.approx(measure_padding(plan, resized_sizes))


@given(datasets(), st.integers(1, 20), st.sampled_from([1, 2, 7, 64]))
def test_evaluation_plan_has_each_image_once_on_its_canvas(sizes, batch_size, world_size):
    plan = Plan.for_evaluation(sizes, 640, batch_size, world_size=world_size)
    ranks, letterbox_canvases = get_rank_steps(plan), np.ceil(compute_resized_sizes(sizes) / 32) * 32
    assert sorted(index for steps in ranks for step in steps for index in step.indices) == list(range(len(sizes)))
    for step in itertools.chain(*ranks):
        assert 1 <= len(step.indices) <= batch_size
        assert (letterbox_canvases[step.indices] == step.canvas).all()
    assert len({len(steps) for steps in ranks}) == 1 or len(plan) * world_size > len(sizes)


def test_evaluation_plan_matches_letterbox():
    sizes = make_random_sizes(30) // 4
    plan = Plan.for_evaluation(sizes, 414, 4)
    for step in plan.epoch(0):
        for index, resized_size in zip(step.indices, plan.get_resized_sizes(step).tolist(), strict=True):
            canvas, placement = letterbox(np.zeros(sizes[index], np.uint8), 414)
            assert (step.canvas, tuple(resized_size)) == (canvas.shape, placement.content)


@pytest.mark.parametrize("count", [128, 2000])
def test_plan_reshuffles_batches_each_epoch(count):
    plan = Plan(make_random_sizes(count))
    first, second = ([frozenset(step.indices.tolist()) for step in plan.epoch(epoch)] for epoch in (0, 1))
    assert len(set(first) & set(second)) <= 2
    assert [step.canvas for step in plan.epoch(0)] != [step.canvas for step in plan.epoch(1)]
    assert (
        list(plan.epoch(1))
        == list(Plan(make_random_sizes(count)).epoch(1))
        != list(Plan(make_random_sizes(count), seed=1).epoch(1))
    )
    fixed = Plan(make_random_sizes(count), shuffle=False)
    assert list(fixed.epoch(0)) == list(fixed.epoch(1))


@pytest.mark.parametrize("seed", range(5))
def test_plan_canvases_match_exhaustive_search(seed):
    sizes = np.repeat(make_random_sizes(7, seed), np.random.default_rng(seed).integers(2, 40, 7), 0)
    resized_sizes = compute_resized_sizes(sizes, 256)
    letterbox_canvases = np.ceil(resized_sizes / 32) * 32
    options = [(side, 256) for side in range(32, 257, 32)] + [(256, side) for side in range(32, 256, 32)]
    areas = np.array([np.where((letterbox_canvases <= canvas).all(1), np.prod(canvas), np.inf) for canvas in options])
    best = min(areas[list(choice)].min(0).sum() for choice in itertools.combinations(range(len(options)), 3))
    assert Plan(sizes, 256, 1, max_shapes=3).pixels == best


def test_plan_uses_short_batches_if_step_count_is_unchanged():
    assert Plan([(480, 640)] * 10 + [(640, 480)] * 10).batch_shapes == [(10, 480, 640), (10, 640, 480)]


@pytest.mark.parametrize(
    ("name", "max_padding"),
    [("coco2014_trainvalno5k", 0.035), ("voc2012_partial", 0.03), ("taco", 0.015), ("uavvaste", 0.042)],
)
def test_plan_padding_on_real_datasets(shared, name, max_padding):
    sizes = load_real_sizes(shared, name)
    assert measure_padding(Plan(sizes), compute_resized_sizes(sizes)) <= max_padding


def test_plan_many_ranks_add_little_padding(shared):
    sizes = load_real_sizes(shared, "coco2014_trainvalno5k")
    one, eight, many = (
        measure_padding(Plan(sizes, world_size=ranks), compute_resized_sizes(sizes)) for ranks in (1, 8, 64)
    )
    assert eight <= one + 0.003
    assert many <= one + 0.015


@pytest.mark.parametrize("fit", ["pad", "crop", "stretch"])
@pytest.mark.parametrize(("rule", "max_size"), [("long", None), ("short", 1333), ("area", None)])
def test_plan_sizing_rules_fit_canvases(rule, max_size, fit):
    sizes = make_random_sizes(500)
    plan = Plan(sizes, 800, 4, rule=rule, max_size=max_size, fit=fit, max_shapes=12)
    assert 6 <= len(plan.canvases) <= 12
    for step in plan.epoch(0):
        resized_sizes = plan.get_resized_sizes(step)
        assert {
            "pad": resized_sizes <= step.canvas,
            "crop": resized_sizes >= step.canvas,
            "stretch": resized_sizes == step.canvas,
        }[fit].all()
        if (rule, fit) == ("short", "pad"):
            assert ((resized_sizes.min(1) == 800) | (resized_sizes.max(1) == 1333)).all()
        if (rule, fit) == ("area", "pad"):
            assert np.allclose(resized_sizes.prod(1), 800**2, rtol=0.01)


@pytest.mark.parametrize("world_size", [1, 3])
def test_plan_pixel_budget_enlarges_batches_on_small_canvases(world_size):
    budget = 8 * 640 * 640
    plan = Plan(make_random_sizes(1000), pixel_budget=budget, world_size=world_size)
    assert sorted(np.concatenate([steps.batches.values for steps in get_rank_steps(plan)])) == list(range(1000))
    assert max(count for count, _, _ in plan.batch_shapes) > 16
    assert all(count >= 1 and count * height * width <= budget for count, height, width in plan.batch_shapes)


def test_plan_multi_scale_shapes_are_equal_in_each_epoch():
    plan = Plan(make_random_sizes(900), batch_size=4, max_shapes=3, scales=(0.5, 1, 1.25), world_size=2)
    shape_counts = [Counter((len(step.indices), *step.canvas) for step in plan.epoch(epoch, 1)) for epoch in (0, 1)]
    assert shape_counts[0] == shape_counts[1]
    assert len(plan.canvases) == 9
    for step in plan.epoch(0, 0):
        assert (plan.get_resized_sizes(step).max(1) == 640 * step.scale).all()


def test_plan_pixel_savings_account_for_scales_and_repeats():
    for options in ({}, {"scales": (0.5, 1)}, {"repeats": [3] * 64}):
        assert Plan([(320, 640)] * 64, **options).pixel_savings == pytest.approx(0.5)


def test_plan_repeats_images():
    repeats = np.arange(50) % 3 + 1
    assert np.array_equal(np.bincount(Plan(make_random_sizes(50), repeats=repeats).epoch(0).batches.values), repeats)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": []}, "no images"),
        ({"sizes": [(4, 0)]}, "Image 0"),
        ({"sizes": [(4, 4), (4,)]}, "height, width"),
        ({"size": 0}, "size"),
        ({"batch_size": 0}, "batch_size"),
        ({"max_shapes": 0}, "max_shapes"),
        ({"pixel_budget": 100}, "at least 409600"),
        ({"repeats": [0, 1]}, "repeats"),
        ({"max_size": 900}, "rule"),
    ],
)
def test_plan_invalid_argument_is_named(options, message):
    with pytest.raises(OptionError, match=message):
        Plan(**{"sizes": [(5, 5), (5, 5)]} | options)


@pytest.mark.parametrize("rank", [None, 2, -1])
def test_plan_invalid_rank_raises(rank):
    with pytest.raises(OptionError, match="rank"):
        Plan(make_random_sizes(8), world_size=2).epoch(0, rank)


def test_plan_halves_padding_of_torchvision_grouped_sampler(shared):
    """Its reference training groups by 8 bins of aspect ratio, and pads each batch to its largest sides."""
    sizes = np.loadtxt(shared / "data/sizes/coco2014_trainvalno5k.csv", int, delimiter=",", skiprows=1)[:, ::-1]
    resized_sizes = (sizes * np.minimum(800 / sizes.min(1), 1333 / sizes.max(1))[:, None]).astype(int)
    groups = np.searchsorted(2 ** np.linspace(-1, 1, 7), sizes[:, 1] / sizes[:, 0], "right")
    order, pixels = np.random.default_rng(0).permutation(len(sizes)), 0
    for members in (resized_sizes[order[groups[order] == group]] for group in np.unique(groups)):
        for batch in np.split(members, range(16, len(members), 16)):
            pixels += len(batch) * (-(-batch.max(0) // 32) * 32).prod()
    reference_padding = 1 - resized_sizes.prod(1).sum() / pixels
    assert Plan(sizes, 800, 16, rule="short", max_size=1333, max_shapes=12).padding <= reference_padding / 2 < 0.1
