"""A parser that writes JSON lists of numbers directly to flat arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Raw
from numpy.typing import DTypeLike, NDArray

from oblong.array_types import Array
from oblong.geometry.ragged import Ragged, compute_offsets
from oblong.jit import compile_if_large

NUMBERS, OBJECT, OTHER = 0, 1, 2
_CHUNK_SIZE = 20_000
_POWERS_OF_TEN = 10.0 ** np.arange(309)
_OPEN, _CLOSE, _BRACE, _COMMA, _QUOTE, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _A, _E, _N, _U = b'[]{," +-.09aenu'
_LOWER_CASE = 32


class ParsedLists(NamedTuple):
    """`lists[i][j]` is innermost list j of text i. A text whose value type is not `NUMBERS` has no lists."""

    lists: Ragged[Ragged[Array]]
    value_types: NDArray[np.uint8]


def parse_number_lists(texts: Sequence[Raw], dtype: DTypeLike = np.float32) -> ParsedLists:
    """Parse `texts`, each valid JSON or empty. Numbers may be quoted, and null inside a list becomes infinity."""
    total_bytes = sum(map(len, texts))
    parse = compile_if_large(_parse_texts, total_bytes)
    # A number takes at least two characters and a list three. Unwritten pages are never allocated.
    numbers, lengths = np.empty(total_bytes // 2 + 1, dtype), np.empty(total_bytes // 3 + 1, np.int64)
    list_counts, value_types = np.zeros(len(texts), np.int64), np.zeros(len(texts), np.uint8)
    number_count = lists = 0
    for start in range(0, len(texts), _CHUNK_SIZE):
        text = np.frombuffer(b"\0".join([*texts[start : start + _CHUNK_SIZE], b""]), np.uint8)
        with np.errstate(all="ignore"):
            added_counts = parse(
                text, numbers[number_count:], lengths[lists:], list_counts[start:], value_types[start:]
            )
        number_count, lists = number_count + added_counts[0], lists + added_counts[1]
    numbers.resize(number_count, refcheck=False)
    return ParsedLists(
        Ragged(Ragged(numbers, compute_offsets(lengths[:lists])), compute_offsets(list_counts)), value_types
    )


def _parse_texts(
    text: Array, numbers: Array, lengths: Array, list_counts: Array, value_types: Array
) -> tuple[int, int]:
    """Parse null-terminated texts. Return the counts of values written to `numbers` and to `lengths`."""
    offset = row = number_count = lists = 0
    while offset < len(text):
        first_number, first_list, list_start = number_count, lists, number_count
        value_type = OBJECT if text[offset] == _BRACE else NUMBERS if text[offset] in (_OPEN, _N, 0) else OTHER
        is_list = text[offset] == _OPEN
        while is_list and value_type == NUMBERS and text[offset] != 0:
            character = text[offset]
            if _ZERO <= character <= _NINE or character == _MINUS:
                offset += 1 if character == _MINUS else 0
                token_start, digits, power = offset, 0.0, 0
                while _ZERO <= text[offset] <= _NINE:
                    digits = digits * 10 + float(text[offset] - _ZERO)
                    offset += 1
                if text[offset] == _POINT:
                    offset += 1
                    while _ZERO <= text[offset] <= _NINE:
                        if power > -30:
                            digits = digits * 10 + float(text[offset] - _ZERO)
                            power -= 1
                        offset += 1
                if text[offset] | _LOWER_CASE == _E:
                    sign = -1 if text[offset + 1] == _MINUS else 1
                    offset += 2 if text[offset + 1] in (_MINUS, _PLUS) else 1
                    exponent = 0.0
                    while _ZERO <= text[offset] <= _NINE:
                        exponent = exponent * 10 + float(text[offset] - _ZERO)
                        offset += 1
                    power += sign * int(min(exponent, 270.0))
                if offset == token_start or text[offset] == _MINUS or text[offset] == _POINT:
                    value_type = OTHER
                    break
                digits = digits * _POWERS_OF_TEN[power] if power >= 0 else digits / _POWERS_OF_TEN[-power]
                numbers[number_count] = -digits if character == _MINUS else digits
                number_count += 1
                offset += 1 if text[offset] == _COMMA else 0
                continue
            if character == _CLOSE and number_count > list_start:
                lengths[lists] = number_count - list_start
                list_start = number_count
                lists += 1
            elif character == _N and text[offset + 1] in (_U, _A):  # null or "nan"
                numbers[number_count] = np.inf
                number_count += 1
                while _A <= text[offset + 1] <= _U:
                    offset += 1
            elif character == _OPEN:
                value_type = OTHER if number_count > list_start else value_type
            elif character > _SPACE and character not in (_COMMA, _QUOTE, _CLOSE):
                value_type = OTHER
            offset += 1
        while text[offset] != 0:
            offset += 1
        if value_type != NUMBERS:
            number_count, lists = first_number, first_list
        list_counts[row] = lists - first_list
        value_types[row] = value_type
        offset += 1
        row += 1
    return number_count, lists
