"""Detection of corrupt JPEG scan data, which decoders normally replace with gray or shifted pixels."""

import os
import re

lazy import simplejpeg

from oblong.errors import FileError
from oblong.io import image_headers, limits
from oblong.io.files import read_bytes

# Cameras pad the scan data with a few bytes, and stray bytes between header segments do not affect the pixels.
_HARMLESS_WARNING = re.compile(r": [1-7] extraneous bytes before marker 0xd9|before marker 0x(?!d[0-79])")


def validate_jpeg_data(path: str | os.PathLike[str]) -> None:
    """Raise `FileError` if `path` is a JPEG for which libjpeg reports corrupt data. Other formats are ignored."""
    file_bytes = read_bytes(path, limits.MAX_IMAGE_BYTES)
    if file_bytes.startswith(image_headers.JPEG):
        try:
            # The smallest scale still decodes every coefficient.
            simplejpeg.decode_jpeg(file_bytes, min_height=1, min_width=1, strict=True)
        except ValueError as error:
            if "Corrupt JPEG data" in str(error) and not _HARMLESS_WARNING.search(str(error)):
                raise FileError(path, f"decodes to wrong pixels ({error})") from None
