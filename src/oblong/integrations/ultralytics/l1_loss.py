"""YOLO26's L1 box loss with the weight that it has on a square canvas."""

from torch import Tensor, nn

_CANVAS_ARGUMENT_INDEX = 7  # `imgsz` of `BboxLoss.forward`


def use_square_l1_normalization(criterion: object) -> None:
    """Make `criterion` divide all four box distances by the canvas's long side, instead of by its height and width.

    This is idempotent. It hooks the criterion's own modules, which are not part of the model or of a checkpoint.
    """
    for head in (criterion, getattr(criterion, "one2many", None), getattr(criterion, "one2one", None)):
        box_loss = getattr(head, "bbox_loss", None)
        if box_loss and box_loss.dfl_loss is None and _square_canvas not in box_loss._forward_pre_hooks.values():
            box_loss.register_forward_pre_hook(_square_canvas)


def _square_canvas(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    index = _CANVAS_ARGUMENT_INDEX
    return *inputs[:index], inputs[index].max().expand(2), *inputs[index + 1 :]
