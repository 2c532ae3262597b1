"""The `oblong` command."""

import sys
from typing import Annotated

import typer

from oblong import __version__
from oblong.cli import check, compare, demo, letterbox, plan, preview, train, val
from oblong.cli.console import stderr, stdout
from oblong.errors import OblongError

app = typer.Typer(
    help="Rectangular training for vision models.\n\n\b\n"
    "oblong plan data.yaml\noblong train data.yaml --epochs 50\noblong demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    plan.plan,
    check.check,
    preview.preview,
    letterbox.letterbox,
    train.train,
    val.val,
    compare.compare,
    demo.demo,
):
    app.command()(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        stdout.print(f"oblong {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line. An error that the user can fix prints one message and exits with status 2."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="oblong")
    except (OblongError, OSError) as error:
        stderr.print(f"error: {error}")
        sys.exit(2)
    except ImportError as error:
        if error.name != "cv2":
            raise
        # opencv-python, which needs libGL, replaces the headless build's files when it is installed later.
        stderr.print(f"error: OpenCV does not load ({error}). Run:")
        stderr.print("  pip install --force-reinstall --no-deps opencv-python-headless")
        sys.exit(2)
