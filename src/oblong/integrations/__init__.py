"""One module for each framework. Only these import torch or a trainer."""

from importlib.util import find_spec

from oblong.errors import MissingExtraError


def require_extra(package: str, extra: str) -> None:
    """Raise `MissingExtraError`, which names the `extra` to install, unless `package` is installed."""
    if find_spec(package) is None:
        raise MissingExtraError(
            f"This needs {package}, which is not installed. "
            f'Install the {extra} extra: in oblong\'s source directory, run  pip install ".[{extra}]"'
        )
