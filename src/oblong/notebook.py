"""The functions that draw objects in a notebook.

Batches and plans are in lower layers than the code that draws them, so `oblong/__init__.py` registers the renderers.
"""

from collections.abc import Callable
from typing import Literal

PNG_RENDERERS: dict[Literal["batch", "plan"], Callable[..., bytes]] = {}
