"""The Accelerate integration."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

lazy from accelerate import Accelerator
lazy from accelerate.state import GradientState

from oblong.integrations.torch import DatasetLoader, Loader


def prepare[AnyLoader: Loader | DatasetLoader](accelerator: Accelerator, loader: AnyLoader) -> AnyLoader:
    """Make `loader` deliver to the device of `accelerator`, and include it in `save_state` and `load_state`."""
    loader.device = accelerator.device
    accelerator.register_for_checkpointing(loader)
    return track_dataloader(accelerator, loader)


def track_dataloader[AnyLoader: Loader | DatasetLoader](accelerator: Accelerator, loader: AnyLoader) -> AnyLoader:
    """Report the last batch of each epoch to `accelerator`, which then applies its accumulated gradients."""
    loader.epoch_context = partial(_register_active_loader, accelerator.gradient_state)
    return loader


class _ActiveLoader:
    remainder = -1  # no image is repeated to fill the last batch

    def __init__(self, loader: Loader | DatasetLoader) -> None:
        self._loader = loader

    @property
    def end_of_dataloader(self) -> bool:
        return self._loader.is_at_last_batch


@contextmanager
def _register_active_loader(state: GradientState, loader: Loader | DatasetLoader) -> Iterator[None]:
    state._add_dataloader(active := _ActiveLoader(loader))
    try:
        yield
    finally:
        state._remove_dataloader(active)
