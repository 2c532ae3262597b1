import copy
import random
import re
import runpy
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from ultralytics.optim import MuSGD

from oblong.integrations.torch import GraphedModel
from oblong.integrations.torch.graphs.flat_gradient import FlatGradient
from tests.integrations.graphs.emulation import emulate_cuda_graphs
from tests.processes import ROOT
from tests.synthetic_datasets import write_dataset

SHAPES = [(2, 3, 8, 12), (3, 3, 12, 8)]


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU())
        self.first, self.second, self.unused = (nn.Conv2d(4, 2, 1) for _ in range(3))

    def forward(self, images):
        features = self.body(images)
        return {"first": self.first(features), "others": (self.second(features), features.argmax(1))}


def compute_loss(outputs, use_second=True):
    return outputs["first"].square().mean() + (outputs["others"][0].abs().mean() if use_second else 0)


def capture_model(model):
    messages = []
    graphed = GraphedModel(model, messages.append)
    graphed.capture([torch.rand(shape) for shape in SHAPES], lambda images: compute_loss(graphed(images)))
    return graphed, messages


def test_plain_loop_ends_on_eager_weights(emulation):
    torch.manual_seed(0)
    model = TwoHeads()
    reference = copy.deepcopy(model)
    graphed, messages = capture_model(model)
    assert (graphed.graph_count, messages) == (2, [])
    batches = [torch.rand(shape) for shape in [*SHAPES, (1, 3, 8, 8)] * 4]  # the third shape is not captured
    for call, module in ((graphed, model), (reference, reference)):
        optimizer = torch.optim.AdamW(module.parameters(), 0.01, eps=1e-3, weight_decay=0.5)
        for index, images in enumerate(batches):
            compute_loss(call(images), use_second=index % 6 > 1).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=index != 7)
    assert emulation.replay_count == 2 * (2 + 8)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_capture_leaves_model_and_generators_unchanged(emulation):
    def get_state():
        gradients = [parameter.grad for parameter in model.parameters()]
        return copy.deepcopy((model.state_dict(), gradients, torch.get_rng_state(), random.getstate()[1]))

    def compute_noisy_loss(images):
        return compute_loss(graphed(images)) * (1 + random.random() + np.random.rand() + torch.rand(()))  # noqa: NPY002

    model, batches = TwoHeads(), [torch.rand(shape) for shape in SHAPES]
    compute_loss(model(batches[0])).backward()
    graphed, expected, numpy_state = GraphedModel(model), get_state(), np.random.get_state()  # noqa: NPY002
    assert graphed.capture(batches, compute_noisy_loss)
    torch.testing.assert_close(get_state(), expected, rtol=0, atol=0)
    np.testing.assert_equal(np.random.get_state(), numpy_state)  # noqa: NPY002


def test_second_forward_before_backward_is_an_error(emulation):
    graphed, _ = capture_model(TwoHeads())
    first, _ = (compute_loss(graphed(torch.rand(shape))) for shape in SHAPES)
    with pytest.raises(RuntimeError, match="one forward pass"):
        first.backward()


def test_python_state_frozen_by_the_capture_is_detected(emulation):
    class Counting(TwoHeads):
        call_count = 0

        def forward(self, images):
            self.call_count += 1
            return super().forward(images.roll(self.call_count, 1))

    graphed, (message,) = capture_model(Counting())
    assert graphed.graph_count == 0 and "differs from the eager one" in message


def test_model_with_a_hook_stays_eager(emulation):
    model, calls = TwoHeads(), []
    model.first.register_forward_hook(lambda *_: calls.append(1))
    graphed, (message,) = capture_model(model)
    graphed(torch.rand(SHAPES[0]))
    assert "hooks" in message and calls == [1]


def test_evaluation_mode_is_eager_and_keeps_the_graphs(emulation):
    model, images = TwoHeads(), torch.rand(SHAPES[0])
    graphed, _ = capture_model(model)
    model.eval()
    torch.testing.assert_close(graphed(images), model(images))
    assert graphed.graph_count == 2


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, MuSGD])
def test_flat_clipping_and_skipped_steps_equal_the_reference(optimizer_class):
    torch.manual_seed(0)
    actual = [torch.randn(6, 4, 3, 3).to(memory_format=torch.channels_last), torch.randn(5, 3)]
    expected, flat_gradient = copy.deepcopy(actual), FlatGradient(actual)
    optimizers = [
        optimizer_class([{"params": values, "use_muon": True}], 0.1, momentum=0.9, nesterov=True, weight_decay=0.1)
        for values in (actual, expected)
    ]
    for scale in (torch.inf, 0.1, 5, torch.nan, 5):
        for first, second in zip(actual, expected, strict=True):
            first.grad = torch.randn_like(first) * scale
            second.grad = first.grad.clone()
        flat_gradient.step_if_finite(optimizers[0], flat_gradient.clip_norm(10))
        if nn.utils.clip_grad_norm_(expected, 10).isfinite():
            optimizers[1].step()
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3 if optimizer_class is MuSGD else 1e-6)


def test_example_loop_has_the_eager_losses(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(write_dataset(tmp_path, 6, sizes=[(64, 96)])), "96", "3"])
    outputs = []
    for context in (emulate_cuda_graphs(), nullcontext()):
        torch.manual_seed(0)
        with context:
            runpy.run_path(str(ROOT / "examples/cuda_graphs_loop.py"))
        outputs.append(capsys.readouterr().out)
    assert "1 batch shapes are replayed" in outputs[0] and "0 batch shapes are replayed" in outputs[1]
    graphed, eager = ([float(value) for value in re.findall(r"loss (\S+)", output)] for output in outputs)
    assert len(eager) == 3 and graphed == pytest.approx(eager, rel=0.01)
