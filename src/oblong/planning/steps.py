"""The steps of one rank in one epoch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from oblong.geometry.ragged import Indices, Ragged
from oblong.geometry.sizing import Size


@dataclass(slots=True, eq=False)
class Step:
    """One batch of a plan.

    Attributes:
        indices: (B,) dataset indices of the images.
        canvas: The (height, width) of the batch.
        scale: The scale factor in multi-scale training.
    """

    indices: Indices
    canvas: Size
    scale: float = 1.0

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Step)
            and (self.canvas, self.scale) == (other.canvas, other.scale)
            and self.indices.tolist() == other.indices.tolist()
        )


@dataclass(frozen=True, slots=True, eq=False)
class Steps(Sequence[Step]):
    """Step `s` has the images `batches[s]`, and the canvas and scale `canvas_scales[canvas_scale_indices[s]]`."""

    batches: Ragged[Indices]
    canvas_scale_indices: Indices
    canvas_scales: Sequence[tuple[Size, float]]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, key: int | slice) -> Any:
        if isinstance(key, slice):
            return Steps(self.batches[key], self.canvas_scale_indices[key], self.canvas_scales)
        return Step(self.batches[key], *self.canvas_scales[self.canvas_scale_indices[key]])

    def __iter__(self) -> Iterator[Step]:
        indices, canvas_scales = self.batches.values, self.canvas_scales
        for (start, stop), index in zip(
            pairwise(self.batches.offsets.tolist()), self.canvas_scale_indices.tolist(), strict=True
        ):
            yield Step(indices[start:stop], *canvas_scales[index])
