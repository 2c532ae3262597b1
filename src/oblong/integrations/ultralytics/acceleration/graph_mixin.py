"""The hooks through which an Ultralytics trainer replays its steps from CUDA graphs."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import PyTree, tree_map_only
from ultralytics.nn.modules import Detect
from ultralytics.nn.tasks import BaseModel
from ultralytics.optim import MuSGD
from ultralytics.utils import RANK
from ultralytics.utils.torch_utils import autocast, unwrap_model

from oblong.integrations.torch.depthwise import ContiguousDepthwise
from oblong.integrations.torch.graphs.capture import format_failure
from oblong.integrations.torch.graphs.graphed_inference import GraphedInference
from oblong.integrations.torch.graphs.graphed_model import GraphedModel
from oblong.integrations.torch.overrides import override_attributes
from oblong.integrations.ultralytics.acceleration.checkpoint_mixin import CheckpointMixin
from oblong.integrations.ultralytics.acceleration.graphed_loss import GraphedLoss, LossResult, has_static_loss
from oblong.integrations.ultralytics.acceleration.hooks import log_on_main_rank

_MAX_GRADIENT_NORM = 10.0  # as in Ultralytics' optimizer step
# Settings under which the step has other shapes than the plan's, or takes another path through the trainer.
_EAGER_SETTINGS = ("compile", "multi_scale", "distill_model")


class GraphMixin(CheckpointMixin):
    """Put this before an Ultralytics trainer whose `train_loader` has `iter_example_batches()`.

    The model must have its `criterion` when `_model_train` is called.
    """

    model: Any
    graphed_model: GraphedModel | None = None
    _graphed_loss: GraphedLoss | None = None
    _graphed_inference: GraphedInference | None = None
    _is_capture_pending = False

    @property
    def are_graphs_requested(self) -> bool:
        return bool(self.options.cuda_graphs)

    @property
    def is_using_graphs(self) -> bool:
        return self.graphed_model is not None and self.graphed_model.context is not None

    def find_eager_reason(self) -> str | None:
        """Return why this run cannot use CUDA graphs, as a clause, or None."""
        for name in _EAGER_SETTINGS:
            if value := getattr(self.args, name):
                return f"{name}={value} is set"
        if self.args.quantize == 8:
            return "quantize=8 is set"
        model: Any = unwrap_model(self.model)
        if type(model).forward is not BaseModel.forward or type(model).loss is not BaseModel.loss:
            return f"{type(model).__name__} has its own forward or loss method"
        if not isinstance(model.model[-1], Detect):
            return f"the model's head is {type(model.model[-1]).__name__}"
        return None

    def preprocess_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        batch = super().preprocess_batch(batch)
        if self.is_using_graphs:
            # The trainer calls `self.model(batch)` next. That call removes the override again, so no copy or
            # checkpoint of the model can contain it.
            vars(self.model)["forward"] = self._intercept_forward
        return batch

    def optimizer_step(self) -> None:
        if self.graphed_model is None or self.graphed_model.context is None:
            return super().optimizer_step()
        flat_gradient = self.graphed_model.context.flat_gradient
        self.scaler.unscale_(self.optimizer)
        norm = flat_gradient.clip_norm(_MAX_GRADIENT_NORM)
        if self.scaler.is_enabled() and type(self.optimizer) in (torch.optim.SGD, MuSGD):
            flat_gradient.step_if_finite(self.optimizer, norm)
        else:
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.ema.update(self.model)
        return None

    def validate(self) -> tuple[Any, Any]:
        if self.graphed_model is None or self.graphed_model.context is None:
            return super().validate()
        model = self.ema.ema
        if self._graphed_inference is not None and not self._graphed_inference.is_valid_for(model):
            self._graphed_inference = GraphedInference(model, self.graphed_model.context)
        try:
            with override_attributes("forward", {model: self._predict_with_graphs}):
                return super().validate()
        except torch.OutOfMemoryError:
            if RANK != -1:  # the other ranks have passed collective calls that a second attempt would repeat
                raise
        self._release_graphs("the GPU has too little memory left for validation")
        return super().validate()

    def final_eval(self) -> None:
        # After graphed validations, cuDNN has not compiled its depthwise kernels for the validation shapes.
        with ContiguousDepthwise() if self.is_using_graphs else nullcontext():
            self._release_graphs()
            super().final_eval()

    def _build_train_pipeline(self) -> None:
        """Ultralytics calls this again, with half the batch size, after an out-of-memory error."""
        self._release_graphs()
        super()._build_train_pipeline()
        self._is_capture_pending = self.are_graphs_requested

    def _model_train(self) -> None:
        """Capture here, since only now are the layers frozen, the checkpoint restored and the callbacks run."""
        super()._model_train()
        if self._is_capture_pending:
            self._is_capture_pending = False
            self._capture_graphs()

    def _capture_graphs(self) -> None:
        self.graphed_model = graphed_model = GraphedModel(self.model, log_on_main_rank)
        if reason := self.find_eager_reason():
            self._release_graphs(reason)
            return
        batches = self.train_loader.iter_example_batches()
        if graphed_model.capture(batches, self._compute_trial_loss):
            assert graphed_model.context is not None
            self._graphed_inference = GraphedInference(self.ema.ema, graphed_model.context)
            log_on_main_rank(f"CUDA graphs for {graphed_model.graph_count} batch shapes match the eager step.")
        else:
            self._release_graphs()

    def _compute_trial_loss(self, batch: dict[str, Any]) -> PyTree:
        assert self.graphed_model is not None
        model: Any = unwrap_model(self.model)
        with autocast(torch.bfloat16 if self.args.amp == "bf16" else self.amp, device=self.device.type):
            batch = super().preprocess_batch(dict(batch))
            if self.graphed_model.graph_count or not has_static_loss(model.criterion):
                loss, loss_items = self._compute_loss(batch)
                return loss.sum(), loss_items
            predictions = self.graphed_model(batch["img"])
        # The reference for the static loss is Ultralytics' criterion at the same precision.
        loss, loss_items = model.loss(batch, tree_map_only(Tensor, Tensor.float, predictions))
        return loss.sum(), loss_items

    def _intercept_forward(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        del vars(self.model)["forward"]
        if isinstance(inputs, dict) and not args and not kwargs:
            return self._compute_loss(inputs)
        return self.model.forward(inputs, *args, **kwargs)

    def _compute_loss(self, batch: dict[str, Any]) -> LossResult:
        assert self.graphed_model is not None
        model: Any = unwrap_model(self.model)
        predictions = self.graphed_model(batch["img"])
        if not self.graphed_model.graph_count or not has_static_loss(model.criterion):
            self._graphed_loss = None
            return model.loss(batch, predictions)
        if self._graphed_loss is None or self._graphed_loss.criterion is not model.criterion:
            self._graphed_loss = GraphedLoss(model.criterion, self.device)
        return self._graphed_loss(predictions, batch)

    def _predict_with_graphs(self, images: Tensor, augment: bool = False) -> PyTree:
        if self._graphed_inference is not None and not augment:
            try:
                return self._graphed_inference(images)
            except RuntimeError as error:
                log_on_main_rank(f"Validating without CUDA graphs, because {format_failure(error)}.")
                self._graphed_inference = None
        return self.ema.ema.predict(images, augment=augment)

    def _release_graphs(self, reason: str | None = None) -> None:
        self._graphed_loss = self._graphed_inference = None
        if self.graphed_model is not None:
            vars(self.model).pop("forward", None)
            self.graphed_model.release(reason)
