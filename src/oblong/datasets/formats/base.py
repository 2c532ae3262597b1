"""The interface that a dataset format implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from oblong.datasets import split_names
from oblong.datasets.builder import DatasetBuilder
from oblong.datasets.filesystem import TrackedFilesystem
from oblong.datasets.scanner import DatasetScanner
from oblong.errors import FileError

STANDARD_SPLITS = ("train", "val", "test")


class SplitReader(ABC):
    """One unread split. Its `repr` is the index key, so it must include every option that affects the result."""

    @abstractmethod
    def read(self, scanner: DatasetScanner) -> DatasetBuilder:
        """Read the split through `scanner`, which records the files for the index."""

    def read_declared_names(self, scanner: DatasetScanner) -> list[str] | None:
        """Return the split's class names if they are known without reading the whole split, or else None."""
        return None


@dataclass(frozen=True)
class DatasetSplits:
    """The readers of a dataset.

    Attributes:
        source: The file or directory that defines the splits.
        main: The reader that opens by default.
        readers: The reader of each named split.
        is_single_split: Whether `source` is the path of `main`, and the other splits were found beside it.
    """

    source: str
    main: SplitReader | None
    readers: dict[str, SplitReader] = field(default_factory=dict)
    is_single_split: bool = False

    @classmethod
    def from_readers(cls, source: str, readers: dict[str, SplitReader]) -> DatasetSplits:
        """Select `train` as the default split, or else `trainval`, or else the only split."""
        only_reader = next(iter(readers.values())) if len(readers) == 1 else None
        return cls(source, readers.get("train") or readers.get("trainval") or only_reader, readers)

    @property
    def splits(self) -> dict[str, SplitReader]:
        """The readers of the standard splits. Other splits open only by name."""
        return {name: self.readers[name] for name in STANDARD_SPLITS if name in self.readers}

    def get_all_readers(self) -> dict[str, SplitReader]:
        """Return the standard splits, with `main` as `train` if it is none of them."""
        return ({"train": self.main} if self.main and self.main not in self.splits.values() else {}) | self.splits

    def get_reader(self, split: str) -> SplitReader:
        name = split_names.normalize_split(split)
        if reader := (self.main if name == "train" else None) or self.readers.get(name):
            return reader
        cause = f"has no split {split!r}; its splits are {list(self.splits)}"
        raise FileError(self.source, f"{cause}. Give the path of the training data" if name == "train" else cause)


@dataclass(frozen=True)
class DiscoveryContext:
    """The filesystem and the caller's options. `image_root` and `base_directories` are from `open_dataset`."""

    filesystem: TrackedFilesystem
    image_root: str | None = None
    base_directories: tuple[str, ...] = ()

    def get_image_root(self, split: str) -> str | None:
        """Return `image_root` for one of several splits: its subdirectory `val`, or `val2017` for `train2017`."""
        if not self.image_root:
            return None
        subdirectory = split_names.find_split_directories(self.filesystem, self.image_root).get(split)
        return subdirectory or split_names.find_sibling_splits(self.filesystem, self.image_root).get(
            split, self.image_root
        )


class DatasetFormat:
    """A dataset format. Each method returns nothing by default, so a subclass overrides only what it needs."""

    def list_splits(self, context: DiscoveryContext, path: str) -> DatasetSplits | None:
        """Return the splits that the file or directory `path` declares, as in a data.yaml."""

    def find_annotations(self, filesystem: TrackedFilesystem, directory: str) -> list[str]:
        """Return the annotations of `directory`: one file for each split, or one directory of per-image files."""
        return []

    def detect(
        self, filesystem: TrackedFilesystem, path: str, split: str | None, image_root: str | None
    ) -> SplitReader | None:
        """Return a reader for `path` as one split, if it is in this format.

        `path` is a file or a directory. For a directory, the format that finds its annotations is asked first.
        """
