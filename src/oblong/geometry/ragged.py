"""Ragged arrays: rows of different lengths in one flat array."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Indices = NDArray[np.int64]
type Polygons = Ragged[Ragged[NDArray[np.float32]]]  # `polygons[i][j]` is part j of object i, as (P, 2) points


def compute_offsets(lengths: ArrayLike) -> Indices:
    """Return the N + 1 offsets of rows with the N `lengths`."""
    lengths = np.asarray(lengths, np.int64)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    return offsets


@dataclass(frozen=True, slots=True, eq=False)
class Ragged[Row](Sequence[Row]):
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` is an array, another `Ragged`, or anything else that takes a slice and an array of row indices.
    `offsets` begins with 0 and ends with `len(values)`.
    """

    values: Any
    offsets: Indices

    @classmethod
    def from_rows(cls, rows: Sequence[Any], empty: Any) -> Ragged[Any]:
        """Concatenate `rows`. `empty` is a row of length 0, which gives the dtype and the trailing shape."""
        return cls(concatenate([empty, *rows]), compute_offsets([len(row) for row in rows]))

    @property
    def lengths(self) -> Indices:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def row_indices(self) -> Indices:
        """The row index of each entry of `values`."""
        return np.arange(len(self)).repeat(self.lengths)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, key: Any) -> Any:
        """Return one row for an integer, or a `Ragged` for a slice, a boolean mask or an index array."""
        if isinstance(key, slice):
            key = np.arange(*key.indices(len(self)))
        if np.ndim(key) == 0:
            row = range(len(self))[operator.index(key)]
            return self.values[self.offsets[row] : self.offsets[row + 1]]
        starts = self.offsets[:-1][key]
        lengths = self.offsets[1:][key] - starts
        offsets = compute_offsets(lengths)
        return Ragged(self.values[np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths)], offsets)

    def filter_values(self, keep: NDArray[np.bool_]) -> Ragged[Row]:
        """Return the same rows with only the values for which the mask `keep` is True."""
        return Ragged(self.values[keep], compute_offsets(keep)[self.offsets])

    @staticmethod
    def concatenate(parts: Sequence[Ragged[Any]]) -> Ragged[Any]:
        values = concatenate([part.values for part in parts])
        return Ragged(values, compute_offsets(np.concatenate([part.lengths for part in parts])))


def concatenate(parts: Sequence[Any]) -> Any:
    """Concatenate arrays, or instances of one class that has a `concatenate` method."""
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else parts[0].concatenate(parts)
