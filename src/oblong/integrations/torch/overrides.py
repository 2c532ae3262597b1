"""Temporary replacements for methods, which leave nothing in a model that is copied or saved."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def override_attributes[Target](name: str, overrides: Mapping[Target, object]) -> Iterator[None]:
    """Within the block, give each key of `overrides` its value as the instance attribute `name`, unless it has one."""
    targets = [target for target in overrides if name not in vars(target)]
    for target in targets:
        vars(target)[name] = overrides[target]
    try:
        yield
    finally:
        for target in targets:
            vars(target).pop(name, None)
