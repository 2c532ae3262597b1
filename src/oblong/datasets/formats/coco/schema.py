"""The fields of a COCO file that are read. Decoding into these structs skips all others."""

import codecs
import contextlib
import re

import msgspec
from msgspec import Raw, Struct

from oblong.datasets.formats.unread_annotations import identify_format
from oblong.errors import FileError

type Id = int | float | str | None

_NON_FINITE_CONSTANT = re.compile(rb'"(?:[^"\\]++|\\.)*+"|(-?Infinity|NaN)', re.DOTALL)
_QUOTED_NAN = b'"nan"'


class Image(Struct, gc=False):
    id: Id = None
    file_name: object = None
    coco_url: Raw = Raw()  # LVIS has no file name.
    height: object = None
    width: object = None


class Category(Struct, gc=False):
    id: Id = None
    name: object = None
    keypoints: object = None


class Annotation(Struct, gc=False):
    """Lists of numbers stay raw, because one Python float for each would dominate the time and memory."""

    id: Id = None
    image_id: Id = None
    category_id: Id = None
    iscrowd: object = 0
    bbox: Raw = Raw()
    segmentation: Raw = Raw()
    keypoints: Raw = Raw()
    attributes: Raw = Raw()


class _ImageReference(Struct):
    image_id: Id = None


class _Categories(Struct):
    categories: list[Category] | None = None


class RunLengths(Struct, gc=False):
    counts: Raw
    size: tuple[int, int]


class Document[Entry](Struct):
    images: list[Image]
    annotations: list[Entry] | None = None
    categories: list[Category] | None = None


def parse_document(text: memoryview, file: str) -> tuple[Document[Annotation], list[tuple[Id, str]]]:
    """Return the document in `text`, the content of `file`, and the image id and cause of each invalid annotation."""
    text = text[3:] if text[:3] == codecs.BOM_UTF8 else text
    try:
        try:
            return _decode_document(text)
        except msgspec.DecodeError:
            file_bytes = bytes(text)
            if b"NaN" not in file_bytes and b"Infinity" not in file_bytes:
                raise
            # Python's json module writes these constants, which are not valid JSON.
            repaired_text = _NON_FINITE_CONSTANT.sub(lambda match: _QUOTED_NAN if match[1] else match[0], file_bytes)
            return _decode_document(repaired_text)
    except msgspec.ValidationError as error:
        if b'"images"' not in (sample := bytes(text[: 2**16])) and (
            cause := identify_format(sample.replace(b"category_id", b""))
        ):
            raise FileError(file, f"is not a COCO file, and {cause}") from None
        raise FileError(
            file, f"is not a COCO file, with lists of images, annotations and categories: {error}"
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if isinstance(error, UnicodeDecodeError) or 0 in text[:4]:
            raise FileError(file, "is not UTF-8 text; save it as UTF-8") from None
        line = (
            bytes(text[: int(position[1])]).count(b"\n") + 1
            if (position := re.search(r"\(byte (\d+)\)", str(error)))
            else None
        )
        raise FileError(file, f"is not valid JSON ({error}); export it again", line) from None
    except RecursionError:
        raise FileError(file, "is nested too deeply to be a COCO file") from None


def _decode_document(text: bytes | memoryview) -> tuple[Document[Annotation], list[tuple[Id, str]]]:
    try:
        return msgspec.json.decode(text, type=Document[Annotation]), []
    except msgspec.ValidationError:
        document = msgspec.json.decode(text, type=Document[Raw])
    annotations, errors = [], []
    for number, entry in enumerate(document.annotations or [], 1):
        try:
            annotations.append(msgspec.json.decode(entry, type=Annotation))
        except msgspec.ValidationError as error:
            reference = _ImageReference()
            with contextlib.suppress(msgspec.ValidationError):
                reference = msgspec.json.decode(entry, type=_ImageReference)
            errors.append((reference.image_id, f"annotation number {number}: {error}"))
    return Document(document.images, annotations, document.categories), errors


def parse_categories(text: memoryview) -> list[Category] | None:
    """Return only the categories in `text`, or None if that needs the repairs or the errors of `parse_document`."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return msgspec.json.decode(text, type=_Categories).categories
    return None


def normalize_id(value: Id) -> Id:
    """Return a key that is equal for the ids 7, 7.0 and "7"."""
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 100 else value
