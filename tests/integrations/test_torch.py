import io
import itertools
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn

import oblong
from oblong.integrations.torch import (
    BatchSampler,
    DatasetLoader,
    Letterboxed,
    Loader,
    collate,
    for_detr,
    for_torchvision,
    from_detr,
    keep_sizes,
    to_source,
)
from tests.integrations.logged_training import UserDataset, summarize_batch
from tests.synthetic_datasets import write_dataset


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return oblong.open_dataset(write_dataset(tmp_path_factory.mktemp("data"), 19))


def make_dataloader(data, loader_class=DataLoader, dataset=None, **options):
    samples, sampler = Letterboxed(dataset or UserDataset(data), fill=0), BatchSampler(data.sizes, 96, 4)
    return loader_class(samples, batch_sampler=sampler, collate_fn=collate, **options)


def assert_boxes_match_pixels(batch):
    """Assert that the boxes of each image have the same bounds as its bright pixels, or that both are absent."""
    for image, target in zip(batch.images, batch.targets, strict=True):
        brightness, boxes = image.float().amax(0), target["boxes"].numpy()
        y, x = torch.nonzero(brightness > brightness.max() / 3).T
        assert bool(len(boxes)) == bool(len(x))
        if len(boxes):
            bounds = [*boxes[:, :2].min(0), *boxes[:, 2:].max(0)]
            np.testing.assert_allclose(bounds, [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=1.5)


def test_dataloader_yields_rectangles_with_user_transforms(data):
    loader = make_dataloader(data)
    epochs = [list(loader), list(loader)]
    orders = [torch.cat([batch.indices for batch in epoch]).tolist() for epoch in epochs]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(19)) and orders[0] != orders[1]
    assert len({batch.images.shape[2:] for batch in epochs[0]}) > 1
    for batch in epochs[0]:
        assert_boxes_match_pixels(batch)


@pytest.mark.parametrize("form", ["albumentations", "pil"])
def test_letterboxed_accepts_albumentations_and_pil_samples(data, form):
    albumentations = pytest.importorskip("albumentations")
    boxes = albumentations.BboxParams("pascal_voc", label_fields=["labels"])
    transform = albumentations.Compose([albumentations.RandomRotate90(p=1)], bbox_params=boxes)
    samples = [
        transform(image=oblong.read_image(path), bboxes=labels.boxes, labels=labels.classes)
        if form == "albumentations"
        else (Image.open(path), {"boxes": labels.boxes.tolist()})
        for path, labels in zip(data.paths, data.labels, strict=True)
    ]
    for batch in make_dataloader(data, dataset=samples):
        assert_boxes_match_pixels(batch)
        if form == "albumentations":
            assert all(target["labels"].dtype == torch.int64 for target in batch.targets)


IMAGE = np.zeros((100, 200, 3), np.uint8)


def load_single_sample(sample, size=64, **options):
    return next(iter(DatasetLoader([sample], [(100, 200)], size, **options)))


@pytest.mark.parametrize(
    "sample",
    [
        (IMAGE, [{"bbox": [1, 2, 3, 4]}]),
        (IMAGE, [1, 2, 30, 40], "cat"),
        {"image": IMAGE, "bbox": [1, 2, 3, 4]},
        {"image": IMAGE, "objects": {"bbox": [[1, 2, 3, 4]]}},
        {"image": IMAGE, "pixel_values": torch.zeros(3, 100, 200)},
        IMAGE.transpose(2, 0, 1),
    ],
)
def test_letterboxed_ambiguous_sample_is_refused(sample):
    with pytest.raises(oblong.OptionError):
        load_single_sample(sample)


@pytest.mark.parametrize("target", [(3, 7), [0, 1, 1], ["a cat", "a pet"], "a cat", None])
def test_letterboxed_non_spatial_target_is_unchanged(target):
    assert load_single_sample((IMAGE, target)).targets == [target]


def test_letterboxed_transforms_masks_under_any_key():
    masks = {"annotation": Image.new("L", (200, 100)), "mask": IMAGE, "labels": torch.zeros(100, 200), "masks": []}
    (target,) = load_single_sample({"image": IMAGE, "area": [20000], **masks}).targets
    assert [target[name].shape for name in masks] == [(32, 64), (32, 64, 3), (32, 64), (0, 32, 64)]
    assert target["area"].tolist() == [32 * 64]


def test_letterboxed_drops_cropped_objects():
    target = {"boxes": [[0, 0, 20, 20], [90, 0, 110, 20]], "labels": [1, 2], "names": ["a", "b"]}
    (target,) = load_single_sample((IMAGE, target), (64, 64), fit="crop").targets
    assert (len(target["boxes"]), target["labels"].tolist(), target["names"]) == (1, [2], ["b"])


@pytest.mark.parametrize("target", [None, {"image_id": 4}])
def test_model_adapters_accept_background_target(target):
    batch = load_single_sample((IMAGE, target))
    assert for_torchvision(batch)[1][0]["boxes"].shape == for_detr(batch)["labels"][0]["boxes"].shape == (0, 4)


def test_letterboxed_warns_of_transposed_sizes():
    with pytest.warns(match="height and width swapped"):
        load_single_sample(np.zeros((200, 100, 3), np.uint8))


@pytest.mark.parametrize("other", [{"evaluation": True}, {"fill": 0}])
def test_dataset_loader_mismatched_state_is_refused(other):
    first, second = (DatasetLoader([IMAGE], [(100, 200)], **options) for options in ({}, other))
    with pytest.raises(oblong.OptionError, match=next(iter(other))):
        second.load_state_dict(first.state_dict())


def test_albumentations_transforms_boxes_reproducibly(data):
    albumentations = pytest.importorskip("albumentations")
    from oblong.integrations.albumentations import Albumentations

    transform = Albumentations([albumentations.VerticalFlip(p=0.5), albumentations.ColorJitter(contrast=0, p=1)])
    single_thread, multi_thread = (
        list(Loader(data, 96, 4, fill=0, transform=transform, workers=workers)) for workers in (1, 3)
    )
    assert (
        list(map(summarize_batch, single_thread))
        == list(map(summarize_batch, multi_thread))
        != list(map(summarize_batch, Loader(data, 96, 4, fill=0)))
    )
    for batch in single_thread:
        assert_boxes_match_pixels(batch)


def test_stateful_dataloader_resumes_from_every_step(data):
    def make_loader(workers):
        return make_dataloader(
            data, StatefulDataLoader, num_workers=workers, multiprocessing_context="fork" if workers else None
        )

    for workers in (0, 2):
        loader, batches, states = make_loader(workers), [], []
        for batch in (batch for _ in range(3) for batch in loader):
            batches.append(summarize_batch(batch))
            torch.save(loader.state_dict(), saved := io.BytesIO())
            states.append(saved.getvalue())
        for completed_steps in (1, 4, 5, 6, 9, 10):
            resumed = make_loader(workers)
            resumed.load_state_dict(torch.load(io.BytesIO(states[completed_steps - 1]), weights_only=False))
            following = itertools.islice((batch for _ in range(3) for batch in resumed), 5)
            assert list(map(summarize_batch, following)) == batches[completed_steps : completed_steps + 5], (
                workers,
                completed_steps,
            )


def test_dataset_loader_state_excludes_prefetched_batches(data):
    def make_loader(**options):
        return DatasetLoader(UserDataset(data), data.sizes, 96, 4, **options)

    loader, resumed = make_loader(num_workers=2, loader_options={"multiprocessing_context": "fork"}), make_loader()
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert list(map(summarize_batch, resumed)) == list(map(summarize_batch, batches))


def test_torchvision_detector_keeps_canvas_and_maps_back(data):
    model = keep_sizes(fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None, num_classes=4))
    for batch in Loader.for_evaluation(data, 96, 4):
        images, targets = for_torchvision(batch)
        assert model.transform(images, targets)[0].tensors.shape == batch.images.shape
        assert all((target["labels"] >= 1).all() for target in targets)
        for index, prediction in zip(batch.indices.tolist(), to_source(targets, batch), strict=True):
            np.testing.assert_allclose(prediction["boxes"], data.labels[index].boxes, atol=1e-3)
            assert prediction["labels"].tolist() == data.labels[index].classes.tolist()


def test_for_detr_matches_processor_and_maps_back(data):
    from transformers import DetrImageProcessor

    processor = DetrImageProcessor(size={"shortest_edge": 360, "longest_edge": 640})
    batch = next(iter(Loader.for_evaluation(data.subset([0]), 640)))  # 90 x 160 becomes 360 x 640, on 384 x 640
    annotations = [
        {"bbox": [x1, y1, x2 - x1, y2 - y1], "category_id": int(class_id), "area": 1}
        for (x1, y1, x2, y2), class_id in zip(data.labels[0].boxes.tolist(), data.labels[0].classes, strict=True)
    ]
    expected = processor(Image.open(data.paths[0]), {"image_id": 0, "annotations": annotations}, return_tensors="pt")
    actual = for_detr(batch)
    assert actual["pixel_mask"][0].sum(1).tolist() == [640] * 360 + [0] * 24
    assert (actual["pixel_values"][..., :360, :] - expected["pixel_values"]).abs().max() < 0.04
    for name in ("boxes", "class_labels"):
        np.testing.assert_allclose(actual["labels"][0][name], expected["labels"][0][name], atol=1e-5)
    np.testing.assert_allclose(from_detr(actual["labels"][0]["boxes"][None], batch)[0], data.labels[0].boxes, atol=1e-3)


@pytest.mark.parametrize(
    ("class_name", "settings", "content_height"),
    [
        ("RTDetrImageProcessor", {}, 96),
        ("RTDetrImageProcessor", {"do_rescale": False}, 96),
        ("DetrImageProcessor", {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]}, 90),
    ],
)
def test_for_detr_follows_processor(data, class_name, settings, content_height):
    import transformers

    processor = getattr(transformers, class_name)(do_resize=False, **settings)
    (batch,) = Loader.for_evaluation(data.subset([0]), 160)  # 90 x 160 on a canvas of 96 x 160
    top = (96 - content_height) // 2
    expected = processor(batch.images[0, :, top : top + content_height], return_tensors="pt")["pixel_values"]
    inputs = for_detr(batch, processor=processor)
    torch.testing.assert_close(inputs["pixel_values"][..., :content_height, :], expected.float(), atol=1e-4, rtol=1e-5)
    assert inputs["pixel_mask"].sum() == content_height * 160
    boxes = from_detr(inputs["labels"][0]["boxes"][None], batch, processor=processor)
    np.testing.assert_allclose(boxes[0], data.labels[0].boxes, atol=1e-3)


def test_compute_map_of_targets_mapped_to_source_is_one(data):
    predictions = []
    for batch in Loader.for_evaluation(data, 96, 4):
        outputs = [target | {"scores": torch.ones(len(target["boxes"]))} for target in for_torchvision(batch)[1]]
        predictions += zip(batch.indices.tolist(), to_source(outputs, batch), strict=True)
    assert oblong.compute_map(data, predictions)["mAP50-95"] == pytest.approx(1)


@torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, recompile_limit=8)
def test_compile_finishes_in_first_epoch_without_fallback(tmp_path):
    sizes = [(side, 256) for side in range(32, 257, 32)]
    data = oblong.open_dataset(write_dataset(tmp_path, 33, sizes=sizes))
    options = {"augment": oblong.Augment(), "recipe": oblong.Recipe(), "epochs": 3, "close_mosaic": 1}
    loader, compiled = Loader(data, 256, 2, scales=(0.5, 1), **options), []

    def backend(graph, _):
        compiled.append(loader.position)
        return graph

    model = torch.compile(lambda images: images.float().mean(), backend=backend, dynamic=False)
    counts = []
    for _ in range(3):
        for batch in loader:
            model(batch.images)
        counts.append(len(compiled))
    assert counts == [len(loader.plan.batch_shapes)] * 3 and counts[0] > 8


def test_dataset_loader_with_augment_names_the_alternatives():
    with pytest.raises(oblong.OptionError, match=r"from_memory.*from_huggingface"):
        DatasetLoader([IMAGE], [(100, 200)], augment=oblong.Augment())


def test_image_classes_reach_the_targets():
    dataset = oblong.Dataset.from_memory(np.zeros((3, 32, 32, 3), np.uint8), image_classes=[2, 0, 1])
    [batch] = Loader(dataset, 32, shuffle=False)
    assert [target["image_class"].item() for target in batch.targets] == [2, 0, 1]
