"""`oblong demo`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from oblong.cli.train import run_and_print
from oblong.errors import OptionError
lazy from oblong.datasets.synthetic import write_demo_dataset

# Small and without downloads or plots, so that it takes about two minutes on two cores.
_SETTINGS = frozendict(imgsz=128, batch=8, nbs=8, close_mosaic=2, warmup_epochs=1, plots=False, amp=False, val=False)


def demo(
    out: Annotated[
        Path | None, typer.Option(help="An empty directory for the data and the run.  [default: under runs/]")
    ] = None,
    epochs: int = 12,
) -> None:
    """Generate a small dataset, train a detector on it, and print the mAP and the pixels saved.

    \b
    oblong demo --out first-try
    """
    if out is None:
        Path("runs").mkdir(exist_ok=True)
        out = Path(tempfile.mkdtemp(prefix="demo-", dir="runs"))
    elif out.exists() and any(out.iterdir()):
        raise OptionError(f"--out {out} is not empty. Pass a new directory.")
    data, settings = str(write_demo_dataset(out / "data")), {**_SETTINGS, "epochs": epochs}
    run_and_print(lambda runner: runner.run_training(data, "yolo11n.yaml", out / "run", settings, {}))
