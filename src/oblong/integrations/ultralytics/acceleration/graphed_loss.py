"""The detection loss and its gradient as one CUDA graph for each batch shape and number of target rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils.loss import E2ELoss, v8DetectionLoss

from oblong.integrations.torch.graphs.capture import GraphPool, StaticBuffers
from oblong.integrations.ultralytics.acceleration.static_loss import StaticDetectionLoss

# A batch uses the smallest of these numbers of target rows that holds its objects. Above the last, the loss is eager.
CAPACITIES = (256, 512, 1024, 2048, 4096)

type Criterion = v8DetectionLoss | E2ELoss
type LossResult = tuple[Tensor, dict[str, Tensor]]


def has_static_loss(criterion: object) -> bool:
    """Return whether `criterion` is exactly the detection loss of YOLOv8, YOLO11 or YOLO26."""
    heads = (criterion.one2many, criterion.one2one) if type(criterion) is E2ELoss else (criterion,)
    return all(type(head) is v8DetectionLoss and head.assigner.topk2 in (1, head.assigner.topk) for head in heads)


class GraphedLoss:
    """Replaces a call of `criterion`, for which `has_static_loss` must hold. A graph is captured at its first use."""

    def __init__(self, criterion: Criterion, device: torch.device) -> None:
        self.criterion = criterion
        self._heads = [criterion.one2many, criterion.one2one] if isinstance(criterion, E2ELoss) else [criterion]
        # These graphs run between a forward and a backward graph, so in their pool they would overwrite activations.
        self._pool, self._buffers = GraphPool(device), StaticBuffers(device)
        self._target_rows = torch.zeros(CAPACITIES[-1], 6, device=device)
        self._losses = torch.zeros(len(self._heads), 3, device=device)
        self._head_weights = torch.zeros(len(self._heads), 1, device=device)
        self._gains = torch.zeros(3, device=device)
        self._coefficients: list[float] = []
        self._graphs: dict[tuple[torch.Size, int], tuple[torch.cuda.CUDAGraph, list[Tensor], object]] = {}

    def __call__(self, predictions: dict[str, Any], batch: dict[str, Any]) -> LossResult:
        """Return the total loss and the detached losses for the log."""
        object_count, image_shape = len(batch["cls"]), batch["img"].shape
        capacity = next((capacity for capacity in CAPACITIES if capacity >= object_count), None)
        if capacity is None:
            return self.criterion(predictions, batch)
        heads = [predictions["one2many"], predictions["one2one"]] if len(self._heads) > 1 else [predictions]
        logits = [head[name] for head in heads for name in ("boxes", "scores")]
        if (image_shape, capacity) not in self._graphs:
            self._graphs[image_shape, capacity] = self._capture_graph(logits, image_shape, capacity)
        graph, buffers, _ = self._graphs[image_shape, capacity]
        for buffer, value in zip(buffers, logits, strict=True):
            buffer.copy_(value.detach())
        columns = [batch["batch_idx"].view(-1, 1), batch["cls"].view(-1, 1), batch["bboxes"]]
        torch.cat(columns, 1, out=self._target_rows[:object_count])
        self._target_rows[object_count:capacity].zero_()
        self._update_coefficients()
        graph.replay()
        total = _AttachGradients.apply(self._compute_total(self._losses, image_shape[0]), buffers, *logits)
        return total, dict(zip(self._heads[-1].loss_names, self._losses[-1].clone(), strict=True))

    def _update_coefficients(self) -> None:
        """The head weights change in each epoch, and a callback may change the gains, so both are graph inputs."""
        criterion = self.criterion
        settings: Any = self._heads[0].hyp
        head_weights = [criterion.o2m, criterion.o2o] if isinstance(criterion, E2ELoss) else [1.0]
        coefficients = [*head_weights, settings.box, settings.cls, settings.dfl]
        if coefficients != self._coefficients:
            self._coefficients = coefficients
            for element, value in zip((*self._head_weights, *self._gains), coefficients, strict=True):
                element.fill_(value)

    def _compute_total(self, losses: Tensor, batch_size: int) -> Tensor:
        return (losses * self._head_weights).sum() * batch_size

    def _capture_graph(
        self, logits: Sequence[Tensor], image_shape: torch.Size, capacity: int
    ) -> tuple[torch.cuda.CUDAGraph, list[Tensor], object]:
        """Return the graph, the buffers in which it replaces `logits` with their gradients, and its constants."""
        buffers = [
            self._buffers.get_tensor(index, torch.empty(value.shape, device="meta"))
            for index, value in enumerate(logits)
        ]
        functions = [StaticDetectionLoss(head, (image_shape[2], image_shape[3])) for head in self._heads]

        def launch_loss() -> None:
            leaves = [buffer.detach().requires_grad_() for buffer in buffers]
            arguments = zip(functions, leaves[::2], leaves[1::2], strict=True)
            losses = [function(boxes, scores, self._target_rows[:capacity]) for function, boxes, scores in arguments]
            weighted_losses = torch.stack(losses) * self._gains
            gradients = torch.autograd.grad(self._compute_total(weighted_losses, image_shape[0]), leaves)
            for buffer, value in zip((self._losses, *buffers), (weighted_losses.detach(), *gradients), strict=True):
                buffer.copy_(value)

        self._target_rows.zero_()  # the rows of an earlier, larger batch may index images that this shape lacks
        with torch.autocast(self._gains.device.type, enabled=False), _allow_atomic_scatter():
            with self._pool.use_capture_stream():
                launch_loss()
            return self._pool.capture(launch_loss)[0], buffers, functions


class _AttachGradients(torch.autograd.Function):
    """Connects a loss value to the `logits` whose `gradients` are already known."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *logits: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *loss_gradients: Tensor) -> tuple[Tensor | None, ...]:
        # The loss scale is applied in float32, before autograd casts the gradients to the dtype of the logits.
        return None, None, *(gradient * loss_gradients[0] for gradient in ctx.gradients)


@contextmanager
def _allow_atomic_scatter() -> Iterator[None]:
    """The loss scatters only maxima, and sums of equal values and zeros, which do not depend on the order."""
    is_enabled = torch.are_deterministic_algorithms_enabled()
    is_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(is_enabled, warn_only=is_warn_only)
