"""Class names as text for a figure, with fallback to installed fonts that have their glyphs."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from oblong.errors import escape_control_characters

_DEFAULT_FAMILY = "DejaVu Sans"  # bundled with Matplotlib
_MAX_NAME_LENGTH = 32
_JOINERS = "\u200c\u200d"  # invisible, but required by Persian and Indic scripts


@dataclass(frozen=True)
class LabelFont:
    """The text of each class id, and the keywords with which Matplotlib draws it literally."""

    names: Mapping[int, str]
    style: Mapping[str, Any]

    @classmethod
    def from_classes(cls, names: list[str], class_ids: Iterable[int]) -> LabelFont:
        """Select fonts for the `names` of `class_ids`. A name without glyphs is replaced by its id, with a warning."""
        texts = {
            class_id: _format_name(names[class_id] if 0 <= class_id < len(names) else "")
            for class_id in sorted(set(class_ids))
        }
        default_font = font_manager.get_font(font_manager.findfont(_DEFAULT_FAMILY))
        characters = {
            character
            for text in texts.values()
            for character in text
            if not default_font.get_char_index(ord(character))
        }
        families, missing = _find_fallback_families(frozenset(characters))
        if unsupported_ids := [class_id for class_id, text in texts.items() if missing.intersection(text)]:
            logging.getLogger("oblong").warning(
                "No installed font has the glyphs of %r, so such classes are shown by id. "
                "Install a font that has them, such as one of the Noto fonts.",
                names[unsupported_ids[0]],
            )
        texts |= {
            class_id: f"class {class_id}" for class_id, text in texts.items() if class_id in unsupported_ids or not text
        }
        return cls(texts, {"family": [_DEFAULT_FAMILY, *families], "parse_math": False, "usetex": False})


def _format_name(name: str) -> str:
    spaced = " ".join(unicodedata.normalize("NFC", name).split())
    text = re.sub(f"[^{_JOINERS}]+", lambda part: escape_control_characters(part[0]), spaced)
    return text if len(text) <= _MAX_NAME_LENGTH else text[: _MAX_NAME_LENGTH - 1] + "\N{HORIZONTAL ELLIPSIS}"


@cache
def _find_fallback_families(characters: frozenset[str]) -> tuple[list[str], frozenset[str]]:
    """Return font families that together cover `characters`, and the characters that no font has."""
    families: list[str] = []
    # Matplotlib's font list is cached, and lacks every font that was installed later.
    for path in sorted(font_manager.findSystemFonts() if characters else [], key=_get_font_sort_key):
        try:
            font = FT2Font(path)
            supported = {character for character in characters if font.get_char_index(ord(character))}
            if not supported or not font.scalable or "emoji" in font.family_name.lower():  # color fonts render as blank
                continue
            if all(entry.fname != path for entry in font_manager.fontManager.ttflist):
                font_manager.fontManager.addfont(path)
        except OSError, RuntimeError:
            continue
        families.append(font.family_name)
        if not (characters := characters - supported):
            break
    return families, characters


def _get_font_sort_key(path: str) -> tuple[bool, bool, bool, str]:
    """Sort regular sans-serif fonts first."""
    name = Path(path).name.lower()
    return "lastresort" in name, bool(re.search("bold|italic|oblique|light|thin|black", name)), "sans" not in name, name
