"""Argument checks that raise `OptionError`."""

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real

from oblong.errors import OptionError


def validate_int(name: str, value: object, min_value: int = 1, max_value: float = math.inf) -> int:
    """Return `value` as an int, or raise an error that names the option."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not min_value <= int(value) <= max_value:
        raise OptionError(f"{name} must be an integer {_format_range(min_value, max_value)}, not {value!r}.")
    return int(value)


def validate_float(name: str, value: object, min_value: float = 0, max_value: float = math.inf) -> float:
    """Return `value` as a finite float, or raise an error that names the option."""
    if not isinstance(value, Real) or not math.isfinite(value) or not min_value <= float(value) <= max_value:
        raise OptionError(f"{name} must be a number {_format_range(min_value, max_value)}, not {value!r}.")
    return float(value)


def validate_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise an error that lists the choices unless `value` is one of them."""
    if value not in tuple(choices):
        raise OptionError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def validate_keys(name: str, mapping: Mapping[str, object], expected_keys: Collection[str]) -> None:
    """Raise an error unless a stored `mapping` has exactly `expected_keys`."""
    if unknown_keys := [key for key in mapping if key not in expected_keys]:
        raise OptionError(
            f"Unknown keys in {name}: {unknown_keys}. Load it into the class that saved it, or upgrade oblong."
        )
    if missing_keys := [key for key in expected_keys if key not in mapping]:
        raise OptionError(f"Missing keys in {name}: {missing_keys}. Load it unchanged into the class that saved it.")


def _format_range(min_value: float, max_value: float) -> str:
    return f"of at least {min_value}" if max_value == math.inf else f"from {min_value} to {max_value}"
