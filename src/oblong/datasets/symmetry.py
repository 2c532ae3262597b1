"""Left/right pairs of keypoints and classes, which swap in a horizontal flip."""

import re
from collections.abc import Collection, Sequence
from numbers import Integral

from oblong.errors import DatasetError, escape_control_characters, quote_value

_OPPOSITE_SIDES = frozendict(left="right", right="left", l="r", r="l")


def validate_flip_index(value: object, keypoint_count: int | None, subject: str) -> tuple[int, ...]:
    """Return `value` as a permutation of `keypoint_count` indices, or raise an error that names `subject`."""
    if isinstance(value, list) and all(isinstance(entry, Integral) for entry in value):
        keypoint_count = len(value) if keypoint_count is None else keypoint_count
        if sorted(value) == list(range(keypoint_count)):
            return tuple(map(int, value))
    requirement = f"a permutation of the {keypoint_count} keypoint indices, counted from 0"
    raise DatasetError(escape_control_characters(f"{subject} must be {requirement}, not {quote_value(value)}."))


def infer_flip_index(names: Sequence[str]) -> tuple[int, ...] | None:
    """Pair keypoint names such as `left_eye` and `right_eye`, or `LHip` and `RHip`. Return None if one is unpaired."""
    words = [tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W_]", n)) for n in names]
    indices = {name: index for index, name in enumerate(words)}
    mirrored = [tuple(_OPPOSITE_SIDES.get(word, word) for word in name) for name in words]
    if mirrored == words or len(indices) < len(names) or not indices.keys() >= set(mirrored):
        return None
    return tuple(indices[name] for name in mirrored)


def compute_class_flip_index(
    names: Sequence[str], class_ids: int | Collection[int] | None = None
) -> tuple[int, ...] | None:
    """Return the class id of each class after a horizontal flip, or None if no classes swap.

    Args:
        names: The name of each class id. Two classes swap if their names differ only in left and right, in any case.
        class_ids: The classes in use, by default all. A pair swaps only if both of its classes are in use.
    """
    selected_ids = range(len(names)) if class_ids is None else class_ids
    if not isinstance(selected_ids, Collection):
        selected_ids = [selected_ids]
    ids_by_name = {name.lower(): class_id for class_id, name in enumerate(names) if class_id in selected_ids}
    flip_index = list(range(len(names)))
    for name, class_id in ids_by_name.items():
        mirrored_name = re.sub("left|right", lambda match: _OPPOSITE_SIDES[match[0]], name)
        flip_index[class_id] = ids_by_name.get(mirrored_name, class_id)
    return None if flip_index == list(range(len(names))) else tuple(flip_index)
