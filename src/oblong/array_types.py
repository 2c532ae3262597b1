"""Array type aliases that several packages share."""

from typing import Any

from numpy.typing import NDArray

type Array = NDArray[Any]
