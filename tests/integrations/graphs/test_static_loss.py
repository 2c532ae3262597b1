import pytest
import torch
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

from oblong.integrations.ultralytics.acceleration import static_loss
from oblong.integrations.ultralytics.acceleration.graphed_loss import GraphedLoss, has_static_loss

BATCH_SIZE, CLASS_COUNT, CANVAS = 3, 7, (160, 160)


def sample_batch(object_count):
    """Return overlapping boxes from under one pixel to most of the canvas, of which some are thin or duplicated."""
    sizes = torch.rand(object_count, 2) ** 3 * 0.9 + 0.004
    boxes = torch.cat([torch.rand(object_count, 2) * (1 - sizes) + sizes / 2, sizes], 1)
    boxes[1::10] = boxes[:-1:10]
    return {
        "img": torch.empty(BATCH_SIZE, 3, *CANVAS),
        "batch_idx": torch.randint(BATCH_SIZE, (object_count,)).sort().values.float(),
        "cls": torch.randint(CLASS_COUNT, (object_count, 1)).float(),
        "bboxes": boxes,
    }


def sample_head_output(reg_max):
    features = [torch.empty(BATCH_SIZE, 1, CANVAS[0] // stride, CANVAS[1] // stride) for stride in (8, 16, 32)]
    anchor_count = sum(level[0].numel() for level in features)
    boxes = torch.randn(BATCH_SIZE, 4 * reg_max, anchor_count) + 1.5
    if reg_max > 1:
        boxes -= torch.arange(reg_max).repeat(4)[:, None] * 0.5  # mostly short distances, which overlap small boxes
    scores = torch.randn(BATCH_SIZE, CLASS_COUNT, anchor_count) - 2
    return {"boxes": boxes.requires_grad_(), "scores": scores.requires_grad_(), "feats": features}


@pytest.mark.parametrize("has_class_weights", [False, True])
@pytest.mark.parametrize("name", ["yolov8n.yaml", "yolo11n.yaml", "yolo26n.yaml"])
def test_graphed_loss_equals_ultralytics_loss(name, has_class_weights, emulation, monkeypatch):
    monkeypatch.setattr(static_loss, "_CHUNK_ELEMENTS", 100_000)  # several chunks
    torch.manual_seed(0)
    model = DetectionModel(name, nc=CLASS_COUNT, verbose=False)
    model.args, model.class_weights = get_cfg(), torch.rand(CLASS_COUNT) + 0.5 if has_class_weights else None
    criterion, reg_max = model.init_criterion(), model.model[-1].reg_max
    assert has_static_loss(criterion)
    graphed = GraphedLoss(criterion, torch.device("cpu"))
    for object_count in (40, 0, 1, 300, 256, 7):
        batch, heads = sample_batch(object_count), [sample_head_output(reg_max) for _ in range(1 + (reg_max == 1))]
        predictions = {"one2many": heads[0], "one2one": heads[1]} if reg_max == 1 else heads[0]
        logits, results = [head[key] for head in heads for key in ("boxes", "scores")], []
        for compute_loss in (graphed, criterion):
            loss, loss_items = compute_loss(predictions, batch)
            gradients = torch.autograd.grad(loss.sum() * 3, logits, allow_unused=True, materialize_grads=True)
            results.append((loss.sum(), loss_items, gradients))
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
        model.args.box *= 1.1
        if reg_max == 1:
            criterion.update()


def test_criterion_subclass_has_no_static_loss():
    model = DetectionModel("yolov8n.yaml", verbose=False)
    model.args = get_cfg()
    assert not has_static_loss(type("CustomLoss", (type(model.init_criterion()),), {})(model))
