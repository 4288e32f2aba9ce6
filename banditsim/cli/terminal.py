"""Where a command's output goes: results to standard output, progress and warnings to standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from banditsim.outputs import strict_json, write_text
from banditsim.report.text import printable

if TYPE_CHECKING:
    from banditsim.report.result import Result

QUIET_SECONDS = 1.0


def complain(message: str) -> None:
    print(printable(message), file=sys.stderr)


def show(result: "Result", *, as_json: bool, report: Path | None = None) -> None:
    """Print a result with its warnings, and write its report to a path that `check_outputs` has passed."""
    from banditsim.report.text import render

    document = result.document()
    try:
        print(strict_json(result.to_dict()) if as_json else render(document, warnings=False), flush=True)
        for warning in document.warnings:
            complain(f"Warning: {warning}")
    finally:  # also when the reader has gone, as `head` does
        if report is not None:
            from banditsim.report.html import page

            write_text(report, page(document))


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """A function to call with the share of work done. The bar appears only on a terminal, once work proves long."""
    started = time.monotonic()
    bar = None
    with ExitStack() as stack:

        def update(share: float) -> None:
            nonlocal bar
            if bar is None and time.monotonic() - started > QUIET_SECONDS and sys.stderr.isatty():
                from rich.console import Console
                from rich.progress import Progress

                bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
                bar.add_task(label, total=1.0)
            if bar is not None:
                bar.update(bar.task_ids[0], completed=share)

        yield update
