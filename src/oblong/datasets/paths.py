"""A compact sequence of file paths."""

import operator
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

type PathLike = str | os.PathLike[str]


@dataclass(frozen=True, slots=True, repr=False)
class Paths(Sequence[Any]):
    """Absolute paths, stored as strings and converted to `Path` on access. An empty string represents None."""

    strings: list[str]

    @classmethod
    def from_paths(cls, paths: Iterable[PathLike | None]) -> Paths:
        return paths if isinstance(paths, Paths) else cls([os.path.abspath(path) if path else "" for path in paths])

    def __len__(self) -> int:
        return len(self.strings)

    def __getitem__(self, key: int | slice) -> Any:
        if isinstance(key, slice):
            return Paths(self.strings[key])
        path = self.strings[operator.index(key)]
        return Path(path) if path else None

    def __repr__(self) -> str:
        return f"<{len(self)} paths>"

    def select_rows(self, indices: Iterable[int]) -> Paths:
        return Paths([self.strings[index] for index in indices])
