import sys
from types import SimpleNamespace

import pytest

from oblong.cli import main


@pytest.fixture
def command(capsys, monkeypatch):
    """Return a function that runs `oblong` with the given arguments and checks its exit status."""

    def run(*args, status=0):
        monkeypatch.setattr(sys, "argv", ["oblong", *map(str, args)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        assert (exit_info.value.code or 0) == status, out + err
        return SimpleNamespace(out=out, err=err)

    return run
