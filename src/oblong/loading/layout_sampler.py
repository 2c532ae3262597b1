"""The conversion of a plan's steps to batch layouts."""

import numpy as np

from oblong.augmentation.config import Augment
from oblong.augmentation.layout import BatchLayout, SamplingContext
from oblong.augmentation.mosaic import MosaicSamplers
from oblong.augmentation.pipeline import MIXING_FIELDS, build_letterbox_layout, sample_augmented_layout
from oblong.datasets import Dataset
from oblong.geometry.ragged import Indices
from oblong.planning.crop_plan import CropSteps
from oblong.planning.plan import BasePlan


class LayoutSampler:
    """The layouts of one rank in one epoch. Each is a pure function of its step index."""

    def __init__(
        self,
        dataset: Dataset,
        plan: BasePlan,
        epoch: int,
        rank: int,
        augment: Augment | None,
        samplers: MosaicSamplers,
        flip_classes: Indices | None,
        pool_size: int,
    ) -> None:
        self._dataset, self._plan, self._epoch, self._rank = dataset, plan, epoch, rank
        self.augment, self._samplers, self.flip_classes = augment, samplers, flip_classes
        self.steps = plan.epoch(epoch, rank)
        self._pool_size = pool_size if augment and any(getattr(augment, name) for name in MIXING_FIELDS) else 0

    def get_partner_pool(self, step_index: int) -> Indices:
        """Return the dataset indices that a step can use: its own, and the preceding ones up to the pool size.

        The first steps of an epoch have too few predecessors, and use the following images instead.
        """
        if isinstance(self.steps, CropSteps):
            return self.steps.image_order[slice(*self.steps.pool_bounds[step_index])]
        start, stop = self.steps.batches.offsets[step_index : step_index + 2].tolist()
        stop = max(stop, self._pool_size)
        return self.steps.batches.values[min(start, stop - self._pool_size) : stop]

    def get_seed(self, step_index: int) -> tuple[int, ...]:
        return self._plan.get_step_seed(self._epoch, self._rank, step_index)

    def sample_layout(self, step_index: int) -> BatchLayout:
        partner_pool, rng = self.get_partner_pool(step_index), np.random.default_rng(self.get_seed(step_index))
        context = SamplingContext(
            self._dataset, self.flip_classes, self._plan, self.steps[step_index], partner_pool, rng
        )
        if self.augment is None:
            return build_letterbox_layout(context)
        return sample_augmented_layout(context, self.augment, self._samplers)
