"""Helpers that run Python in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TWO_RANK_ARGS = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")


def build_environment(**variables):
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))} | variables


def run_python(*args, cwd=None, check=True, **variables):
    command = [sys.executable, *map(str, args)]
    process = subprocess.run(
        command, cwd=cwd, env=build_environment(**variables), capture_output=True, text=True, timeout=900
    )
    assert not (check and process.returncode), process.stdout[-3000:] + process.stderr[-6000:]
    return process


def make_import_blocker(*packages):
    """Return code after which importing any of `packages` fails, as if it were not installed."""
    return f"import sys; sys.modules.update(dict.fromkeys({packages!r}))\n"
