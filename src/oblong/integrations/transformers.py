"""The Hugging Face `Trainer` integration."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oblong.errors import OptionError
from oblong.integrations import require_extra
from oblong.integrations.accelerate import track_dataloader
from oblong.integrations.torch import DatasetLoader, Loader, gather

require_extra("transformers", "transformers")

import torch  # noqa: E402
import transformers  # noqa: E402
from accelerate.utils import find_batch_size, send_to_device  # noqa: E402

_STATE_FILE_NAME = "oblong_state.json"


class Trainer(transformers.Trainer):
    """A `Trainer` that accepts a `Loader` or `DatasetLoader` as a dataset, and uses that loader's batch size."""

    _has_uneven_batches = False

    def get_train_dataloader(self) -> Any:
        if not isinstance(loader := self.train_dataset, Loader | DatasetLoader):
            raise OptionError("train_dataset must be a Loader or DatasetLoader from oblong.integrations.torch.")
        if self.args.auto_find_batch_size:
            raise OptionError("auto_find_batch_size cannot change the loader's batch size. Set it to False.")
        self._train_batch_size = self.args.per_device_train_batch_size = loader.plan.batch_size
        return self._validate_loader(loader)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        updates_per_epoch = -(-len(dataloader) // self.args.gradient_accumulation_steps)
        position = {"epoch": self.state.global_step // updates_per_epoch, "step": num_batches}
        dataloader.load_state_dict(dataloader.state_dict() | position)
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset: Any = self.eval_dataset if eval_dataset is None or isinstance(eval_dataset, str) else eval_dataset
        dataset = dataset[eval_dataset] if isinstance(eval_dataset, str) else dataset
        if isinstance(dataset, Loader | DatasetLoader):
            return track_dataloader(self.accelerator, self._validate_loader(dataset))
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader | DatasetLoader):
            return self.get_eval_dataloader(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Support uneven batch lengths, which the base class assumes to be equal when it weights losses and gathers."""
        if not isinstance(dataloader, Loader | DatasetLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        original_batch_size = self.args.per_device_eval_batch_size
        self.args.per_device_eval_batch_size, self._has_uneven_batches = 1, True
        if dataloader.plan.world_size > 1:
            self.gather_function = lambda local_outputs: send_to_device(
                _concatenate_outputs(gather([send_to_device(local_outputs, "cpu")])), self.args.device
            )
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)  # type: ignore[arg-type]
        finally:
            self.args.per_device_eval_batch_size, self._has_uneven_batches = original_batch_size, False

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        return (
            loss.repeat(find_batch_size(inputs)) if self._has_uneven_batches and loss is not None else loss,
            logits,
            labels,
        )

    def _validate_loader[AnyLoader: Loader | DatasetLoader](self, loader: AnyLoader) -> AnyLoader:
        if self.args.n_gpu > 1:
            raise OptionError("One process would split each batch over several GPUs. Start the script with torchrun.")
        plan = loader.plan
        if plan.config.is_evaluation and len(plan.epoch(0, plan.world_size - 1)) < len(plan):
            raise OptionError(
                f"Evaluation needs equal batch counts on all ranks, but got {len(plan.sizes)} images for "
                f"world_size={plan.world_size}. Add images, or use fewer ranks."
            )
        return loader

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self.args.should_save:
            Path(output_dir, _STATE_FILE_NAME).write_text(json.dumps(self.train_dataset.state_dict()))  # type: ignore[union-attr]

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Also refuse a checkpoint from other data or options."""
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and not self.args.ignore_data_skip and (file := Path(checkpoint, _STATE_FILE_NAME)).exists():
            self.get_train_dataloader().load_state_dict(json.loads(file.read_text()))


def _concatenate_outputs(rank_outputs: Sequence[Any]) -> Any:
    """Concatenate the outputs of all ranks. A list of dictionaries has one for each image, as DETR's labels do."""
    first = rank_outputs[0]
    if isinstance(first, torch.Tensor):
        return torch.cat([torch.atleast_1d(output) for output in rank_outputs])
    if isinstance(first, Mapping):
        return {name: _concatenate_outputs([output[name] for output in rank_outputs]) for name in first}
    if isinstance(first, list) and isinstance(first[0], Mapping):
        return [*output for output in rank_outputs]
    return type(first)(map(_concatenate_outputs, zip(*rank_outputs, strict=True)))
