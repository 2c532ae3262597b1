"""Console output. Results go to stdout and messages to stderr. Text is never interpreted as markup."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.text import Text
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from oblong.errors import escape_control_characters


class _EscapingConsole(Console):
    """A console that escapes control characters in every string, since file and class names may contain them."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str("\n".join(map(escape_control_characters, text.split("\n"))), **options)


stdout = _EscapingConsole(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = _EscapingConsole(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes (completed, total). On a terminal, it updates a progress bar on stderr."""
    if not stderr.file.isatty():
        yield lambda completed, total: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=stderr, transient=True) as bar:
        task = bar.add_task(description, total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)
