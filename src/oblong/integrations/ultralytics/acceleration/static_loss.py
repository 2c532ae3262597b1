"""The task-aligned detection loss (TOOD, arXiv 2108.07755) with static shapes and no host read.

Hyperparameters, box decoding and the IoU come from the Ultralytics criterion that this loss replaces.
Shapes: B images, C classes, A anchors, N target rows including padding, K = N * topk anchor claims.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from ultralytics.utils.loss import v8DetectionLoss
from ultralytics.utils.metrics import bbox_iou
from ultralytics.utils.ops import xywh2xyxy, xyxy2xywh

from oblong.geometry.sizing import Size

_CHUNK_ELEMENTS = 1 << 22  # of an (objects, anchors) matrix; the IoU keeps about 20 of them at once


class _Targets(NamedTuple):
    images: Tensor  # (N,) image indices
    classes: Tensor  # (N,)
    boxes: Tensor  # (N, 4) corners in pixels; padding rows are all zero


class StaticDetectionLoss:
    """The loss of one detection head on one canvas. All constants are created here, outside a graph capture."""

    def __init__(self, criterion: v8DetectionLoss, canvas: Size) -> None:
        self._criterion, device = criterion, criterion.device
        points, strides = [], []
        for stride in map(int, criterion.assigner.stride):
            rows, columns = (torch.arange(side // stride, device=device) + 0.5 for side in canvas)
            points.append(torch.cartesian_prod(rows, columns).flip(1))
            strides.append(torch.full((len(rows) * len(columns), 1), float(stride), device=device))
        self._points, self._strides = torch.cat(points), torch.cat(strides)  # (A, 2) in grid cells, and (A, 1)
        self._canvas_scale = torch.tensor(canvas[::-1] * 2, dtype=torch.float32, device=device)
        self._l1_scale = float(max(canvas))  # what the L1 loss divides the four distances by, as on a square
        self._bins = torch.arange(criterion.reg_max, dtype=torch.float32, device=device)

    def __call__(self, box_logits: Tensor, class_logits: Tensor, target_rows: Tensor) -> Tensor:
        """Return the (3,) box, class and distance losses, without their gains and the batch size.

        Args:
            box_logits: (B, 4 * reg_max, A), float32.
            class_logits: (B, C, A), float32.
            target_rows: (N, 6) image index, class, and normalized center x, center y, width and height. Padding rows
                are all zero.
        """
        boxes = xywh2xyxy(target_rows[:, 2:] * self._canvas_scale)
        targets = _Targets(target_rows[:, 0].long(), target_rows[:, 1].long(), boxes)
        with torch.no_grad():
            objects, anchors, weights = self._assign_anchors(box_logits, class_logits, targets)
        images, classes = targets.images[objects], targets.classes[objects]

        # BCE(x, t) = softplus(x) - t * x, so no dense (B, C, A) target is needed.
        positive_terms = _gather_logits(class_logits, images, classes, anchors) * weights
        class_losses = functional.softplus(class_logits).sum((0, 2))
        if self._criterion.class_weights is not None:
            class_weights = self._criterion.class_weights.flatten()
            class_losses, positive_terms = class_losses * class_weights, positive_terms * class_weights[classes]

        channels = torch.arange(box_logits.shape[1], device=box_logits.device)
        logits = _gather_logits(box_logits, images[:, None], channels, anchors[:, None])
        points, strides = self._points[anchors], self._strides[anchors]
        expected_boxes = boxes[objects] / strides
        box_losses = 1 - _compute_ciou(self._criterion.bbox_decode(points, logits[None])[0], expected_boxes)
        expected_distances = torch.cat([points - expected_boxes[:, :2], expected_boxes[:, 2:] - points], 1)
        if len(self._bins) > 1:
            positions = expected_distances.clamp(0, len(self._bins) - 1.01)
            soft_targets = (1 - (positions[..., None] - self._bins).abs()).clamp(min=0)
            distance_losses = -(logits.unflatten(1, (4, -1)).log_softmax(-1) * soft_targets).sum(-1)
        else:
            distance_losses = (logits - expected_distances).abs() * strides / self._l1_scale
        sums = box_losses * weights, class_losses.sum() - positive_terms.sum(), distance_losses.mean(-1) * weights
        return torch.stack([terms.sum() for terms in sums]) / weights.sum().clamp(min=1)

    def _assign_anchors(self, box_logits: Tensor, class_logits: Tensor, targets: _Targets) -> tuple[Tensor, ...]:
        """Return the (K,) object index, anchor index and weight of each claim. Rejected claims have the weight 0."""
        assigner, object_count, anchor_count = self._criterion.assigner, len(targets.boxes), len(self._points)
        predicted_boxes = self._criterion.bbox_decode(self._points, box_logits.mT.contiguous()) * self._strides
        object_indices = torch.arange(object_count, device=box_logits.device)

        # Each object claims its `topk` best candidates, and each anchor records the object that it overlaps most.
        best_objects = object_indices.new_zeros(len(class_logits), anchor_count)
        anchor_chunks, claim_chunks = [], []
        chunk_count = -(-object_count * anchor_count // _CHUNK_ELEMENTS)
        for indices in object_indices.chunk(chunk_count):
            images, classes, boxes = (column[indices] for column in targets)
            is_candidate = self._find_candidates(boxes)
            overlaps = _compute_ciou(boxes[:, None], predicted_boxes[images]).clamp_(min=0).where(is_candidate, 0)
            top_anchors = self._compute_alignment(class_logits[images, classes], overlaps).topk(assigner.topk).indices
            anchor_chunks.append(top_anchors)
            claim_chunks.append(is_candidate.gather(1, top_anchors))
            keys = _pack_argmax_keys(overlaps, indices[:, None], object_count)
            best_objects.scatter_reduce_(0, images[:, None].expand_as(keys), keys, "amax")
        anchors, is_claimed = torch.cat(anchor_chunks).flatten(), torch.cat(claim_chunks).flatten().float()

        # An anchor with several claims goes to the recorded object, and its claims share the weight equally.
        objects = object_indices[:, None].expand(-1, assigner.topk).flatten()
        images = targets.images[objects]
        slots = images * anchor_count + anchors
        claim_counts = is_claimed.new_zeros(best_objects.numel()).scatter_add_(0, slots, is_claimed)[slots]
        objects = torch.where(claim_counts > 1, object_count - 1 - best_objects.take(slots) % object_count, objects)

        def get_object_maximum(values: Tensor) -> Tensor:
            return values.new_zeros(object_count).scatter_reduce_(0, objects, values, "amax")[objects]

        # The recorded object is a candidate for the anchor unless its overlap is 0, and then the weight is 0 too.
        is_positive = (is_claimed > 0) & (best_objects.take(slots) >= object_count)
        overlaps = _compute_ciou(targets.boxes[objects], predicted_boxes[images, anchors]).clamp_(min=0)
        overlaps = overlaps.where(is_positive, 0)
        alignments = self._compute_alignment(class_logits[images, targets.classes[objects], anchors], overlaps)
        if assigner.topk2 == 1:
            keys = _pack_argmax_keys(alignments, anchors, anchor_count)
            is_best = keys == get_object_maximum(keys)
            alignments, overlaps = alignments * is_best, overlaps * is_best
        weights = alignments * get_object_maximum(overlaps) / (get_object_maximum(alignments) + assigner.eps)
        return objects, anchors, weights / claim_counts.clamp(min=1)

    def _find_candidates(self, boxes: Tensor) -> Tensor:
        """Return the (N, A) mask of the anchors inside each box, after thin boxes are widened."""
        assigner = self._criterion.assigner
        is_valid = boxes.sum(1, keepdim=True) > 0
        widened = xyxy2xywh(boxes)
        if widen_thin_boxes := getattr(assigner, "widen_thin_boxes", None):
            is_valid = is_valid & (widen_thin_boxes(widened[:, 2:], is_valid) <= self._strides.T)
        else:  # Ultralytics 8.4.190
            widened[:, 2:].clamp_(min=assigner.stride_val)
        left, top, right, bottom = xywh2xyxy(widened).split(1, 1)
        x, y = (self._points * self._strides).T
        return (x > left) & (y > top) & (x < right) & (y < bottom) & is_valid

    def _compute_alignment(self, class_logits: Tensor, overlaps: Tensor) -> Tensor:
        return class_logits.sigmoid() ** self._criterion.assigner.alpha * overlaps**self._criterion.assigner.beta


def _compute_ciou(first_boxes: Tensor, second_boxes: Tensor) -> Tensor:
    return bbox_iou(first_boxes, second_boxes, xywh=False, CIoU=True).squeeze(-1)


def _gather_logits(logits: Tensor, images: Tensor, channels: Tensor, anchors: Tensor) -> Tensor:
    """Return `logits[images, channels, anchors]`, with a backward pass that does not sort the indices."""
    indices = (images * logits.shape[1] + channels) * logits.shape[2] + anchors
    return logits.flatten().gather(0, indices.flatten()).view(indices.shape)


def _pack_argmax_keys(values: Tensor, indices: Tensor, index_count: int) -> Tensor:
    """Return integers whose maximum is at the largest of the non-negative `values`, and at its lowest index."""
    return values.view(torch.int32).long() * index_count + (index_count - 1 - indices)
