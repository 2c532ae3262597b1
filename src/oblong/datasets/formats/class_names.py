"""Class name files, and the merging of free-text names."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from oblong.datasets.filesystem import TrackedFilesystem
from oblong.errors import FileError
from oblong.io import limits

NAME_FILES = (
    "classes.txt",
    "obj.names",
    "classes.names",
    "_darknet.labels",
    "_classes.txt",
    "labels.txt",
    "class_names.txt",
    "label_list.txt",
)


def read_class_names(filesystem: TrackedFilesystem, file: str) -> list[str]:
    """Return the name on each line of `file`, except empty lines and comments that start with `# `."""
    lines = filesystem.read_text(file, limits.MAX_CONFIG_BYTES).splitlines()
    names = [name for line in lines if (name := line.strip()) and not name.startswith("# ")]
    if len(names) > limits.MAX_CLASSES:
        raise FileError(file, f"has {len(names):,} class names, but the limit is {limits.MAX_CLASSES:,}")
    return names


def get_merge_key(name: str) -> str:
    """Return one key for names that differ only in white space, Unicode form or case, except single letters."""
    key = "".join(unicodedata.normalize("NFKC", name).split())
    return key if len(key) == 1 else key.casefold()


def merge_spellings(names: Iterable[str], declared_names: Sequence[str]) -> dict[str, str]:
    """Map each of `names` to its class: a declared name, or else the most frequent spelling with the same key."""
    counts, declared = Counter(names), set(declared_names)
    classes_by_key: dict[str, str] = {}
    for name in [*declared_names, *sorted(counts, key=lambda name: (-counts[name], name))]:
        classes_by_key.setdefault(get_merge_key(name), name)
    return {name: name if name in declared else classes_by_key[get_merge_key(name)] for name in counts}
