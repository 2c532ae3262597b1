"""Figure creation and encoding. A Matplotlib `Figure` is used directly, without pyplot's global state."""

import io
from pathlib import Path

lazy from matplotlib.figure import Figure

from oblong.errors import OptionError

DPI = 100
TEXT_COLOR, MUTED_COLOR, ACCENT_COLOR, PADDING_COLOR = "#1c2330", "#7b8494", "#1769d2", "#f0509a"
_FORMATS = ("png", "jpg", "jpeg", "webp", "svg", "pdf")


def create_figure(width: float, height: float, layout: str = "none") -> Figure:
    """Return a white figure of `width` x `height` pixels."""
    return Figure((width / DPI, height / DPI), DPI, facecolor="white", layout=layout)  # type: ignore[arg-type]


def get_figure_format(path: Path) -> str:
    """Return the file format for the suffix of `path`."""
    if (suffix := path.suffix.lower().removeprefix(".")) not in _FORMATS:
        raise OptionError(f"{path} must end in one of {', '.join(f'.{name}' for name in _FORMATS)}.")
    return suffix


def encode_figure(figure: Figure, format: str = "png") -> bytes:
    file = io.BytesIO()
    quality = {"pil_kwargs": {"quality": 92}} if format in ("jpg", "jpeg", "webp") else {}
    figure.savefig(file, format=format, dpi=DPI, facecolor="white", **quality)  # type: ignore[arg-type]
    return file.getvalue()
