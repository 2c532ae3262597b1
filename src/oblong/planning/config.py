"""The options that determine a plan's steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from numpy.typing import ArrayLike

from oblong.geometry.ragged import Indices
from oblong.geometry.sizing import Fit, Rule, Sizing


class SizingOptions(TypedDict, total=False):
    """The keywords that `Plan` and `Plan.for_evaluation` pass to `Sizing`."""

    stride: int
    rule: Rule
    max_size: int | None
    fit: Fit


class EvaluationOptions(SizingOptions, total=False):
    """The keywords of `Plan.for_evaluation`, except `world_size`."""

    upscale: bool


class PlanOptions(SizingOptions, total=False):
    """The keywords of `Plan`, except `world_size`."""

    max_shapes: int
    shuffle: bool
    seed: int
    pixel_budget: int | None
    scales: Sequence[float]
    repeats: ArrayLike | None


@dataclass(frozen=True, slots=True, eq=False)
class PlanConfig:
    """The validated arguments of a plan, as `Plan` documents them. The defaults describe an evaluation plan."""

    sizing: Sizing
    batch_size: int
    world_size: int
    is_evaluation: bool = True
    max_shapes: int = 0
    shuffle: bool = False
    seed: int = 0
    pixel_budget: int | None = None
    scales: tuple[float, ...] = (1.0,)
    repeats: Indices | None = None

    def to_stored(self) -> dict[str, object]:
        """Return the fields under their stored keys. The keys are a file format, so never rename one."""
        common = {"evaluation": self.is_evaluation, "batch_size": self.batch_size, "world_size": self.world_size}
        training = {
            "max_shapes": self.max_shapes,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "pixel_budget": self.pixel_budget,
            "scales": self.scales,
            "repeats": self.repeats,
        }
        return {**self.sizing.to_stored(), **common, **({} if self.is_evaluation else training)}
