"""Prints progress, notes and tables in the terminal. User text is never interpreted as markup."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

LOG_INTERVAL_S = 15.0
_stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)


def print_note(message: str) -> None:
    _stderr.print(f"note: {message}", soft_wrap=True)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*header, title=title, title_justify="left", box=None, min_width=len(title))
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)


@contextmanager
def show_progress(log_stages: bool = False) -> Iterator[Callable[[str, float, float], None]]:
    """Yield a callback that displays stage, done and total as a progress bar.

    If stderr is not a terminal, it prints a line every `LOG_INTERVAL_S` and, with `log_stages`, at each new stage.
    """
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=_stderr, transient=True, disable=not _stderr.is_terminal) as bar:
        task, logged = bar.add_task("starting", total=None), time.monotonic()

        def update_bar(stage: str, done: float, total: float) -> None:
            nonlocal logged
            is_new_stage = log_stages and stage != bar.tasks[0].description
            due = is_new_stage or time.monotonic() - logged >= LOG_INTERVAL_S
            bar.update(task, description=stage, completed=done, total=total)
            if due and done and not _stderr.is_terminal:  # an input error must be the only output
                logged = time.monotonic()
                _stderr.print(stage if is_new_stage else f"{done / max(total, 1):4.0%} {stage}", soft_wrap=True)

        yield update_bar
