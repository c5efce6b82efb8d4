"""Log messages and progress bars. Both go to standard error, and users' text is never read as markup.

The package logs to the logger `sgf_jax`, which has its own handler and the level INFO. A program can raise that level,
which also hides the progress bars, or replace the handler.
"""

import datetime
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_SECONDS_BETWEEN_PROGRESS_LINES = 30

_console = Console(stderr=True, markup=False, highlight=False, emoji=False)
_package_logger = logging.getLogger("sgf_jax")


class _ConsoleHandler(logging.Handler):
    """Prints above any live progress bar, and marks warnings."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        message = f"{record.levelname.capitalize()}: {self.format(record)}" if is_warning else self.format(record)
        _console.print(message, soft_wrap=True, style="yellow" if is_warning else None)


# A program that configured the logger before this module was imported keeps its settings.
if not _package_logger.handlers:
    _package_logger.addHandler(_ConsoleHandler())
    _package_logger.propagate = False  # or a program with a root handler would print each message twice
if _package_logger.level == logging.NOTSET:
    _package_logger.setLevel(logging.INFO)


def get_logger(name: str) -> logging.Logger:
    """Returns the logger of the module `name`. Importing this function has installed the package's handler."""
    return logging.getLogger(name)


def silence_output() -> None:
    """Hides all messages and progress bars, as every host but the primary one does."""
    _console.quiet = True


def truncate_list(items: Sequence[str], max_count: int = 10) -> list[str]:
    """Returns the first `max_count` items, followed by a count of the others."""
    if len(items) <= max_count:
        return list(items)
    return [*items[:max_count], f"and {len(items) - max_count} more"]


class ProgressBar:
    """Shows the count, the rate and the remaining time. Without a terminal, it logs a line every 30 seconds."""

    def __init__(self, title: str, total: int, unit: str, completed: int = 0) -> None:
        self._title = title
        self._total = total
        self._unit = unit
        self._completed = float(completed)
        self._first_sample: tuple[float, float] | None = None  # a time, and the count at that time
        self._last_line_time = time.monotonic()
        self._progress = Progress(
            TextColumn(title, markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=_console,
            transient=True,
            redirect_stdout=False,
            disable=not (_console.is_terminal and _package_logger.isEnabledFor(logging.INFO)),
        )
        self._task = self._progress.add_task(f"{completed}/{total}", total=total, completed=completed)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def advance(self, amount: float = 1, note: str = "") -> None:
        """Adds `amount` to the count, and shows `note` after the rate."""
        current_time = time.monotonic()
        self._completed += amount
        # The first item waits for compilation, so the rate is measured from its end.
        self._first_sample = self._first_sample or (current_time, self._completed)
        first_time, first_count = self._first_sample
        text = f"{round(self._completed, 2):.10g}/{self._total}"
        if current_time > first_time and self._completed > first_count:
            items_per_second = (self._completed - first_count) / (current_time - first_time)
            remaining_time = datetime.timedelta(seconds=round(max(self._total - self._completed, 0) / items_per_second))
            text += f"  {items_per_second:.2f} {self._unit}/s  {remaining_time} left  {note}"
        self._progress.update(self._task, completed=self._completed, description=text)
        if self._progress.disable and current_time - self._last_line_time > _SECONDS_BETWEEN_PROGRESS_LINES:
            self._last_line_time = current_time
            _package_logger.info("%s %s", self._title, text)


def track_progress[Item](items: Iterable[Item], title: str, total: int) -> Iterator[Item]:
    """Yields `items`, which stand for one image each, under a progress bar."""
    with ProgressBar(title, total, unit="images") as progress:
        for item in items:
            yield item
            progress.advance()
