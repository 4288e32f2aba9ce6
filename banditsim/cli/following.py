"""`banditsim monitor --follow`: reading a growing log, and telling the terminal and an open page how it stands."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from banditsim.cli.terminal import complain
from banditsim.data.log import Log
from banditsim.errors import InputError
from banditsim.online.interrupts import deferred_interrupts
from banditsim.online.logs.monitor import LogMonitor
from banditsim.outputs import write_text
from banditsim.report.document import Document, State
from banditsim.report.live import LivePage

NEWS_SECONDS = 2.0


class _News:
    """The page is written again even when no row has come, which tells an open copy that the monitor still runs."""

    def __init__(self, report: Path | None) -> None:
        self.due = 0.0
        self.has_page = False
        self.last_row_time: float | None = None
        self._report = report
        self._page = LivePage(NEWS_SECONDS, "the monitor")
        self._document = Document("Monitor", ["Waiting for the log's first rows."], state=State("continue", "Waiting"))
        self._rows = 0

    def tell(self, status: LogMonitor | None) -> None:
        if status is not None and status.steps > self._rows:
            told = self._document.warnings
            self._rows = status.steps
            self._document = status.document()
            complain(f"{status.steps:,} rows. {' '.join(self._document.verdict[:2])}")
            for warning in self._document.warnings:
                if warning not in told:
                    complain(f"Warning: {warning}")
        self._write()
        self.due = time.monotonic() + NEWS_SECONDS

    def end(self, status: LogMonitor | None, ending: str, trouble: Sequence[str] = ()) -> None:
        if status is not None:
            self._document = status.document()
        self._write(ending=ending, trouble=trouble)

    def _write(self, **facts: Any) -> None:
        if self._report is not None:
            html = self._page.html(lambda: self._document, last_event=("new row", self.last_row_time), **facts)
            write_text(self._report, html)
            self.has_page = True


def standing_verdict(status: LogMonitor) -> str | None:
    """`stopped`, unless the result says not to act on it: later rows contradict it, or a guardrail seems broken."""
    if status.stopped in (None, "drift", "horizon"):
        return status.stopped
    state = status.document().state
    return None if state is not None and state.tone == "doubt" else status.stopped


def follow_until_verdict(
    pieces: Iterator[Log | None], options: dict[str, Any], idle: float | None, report: Path | None
) -> tuple[LogMonitor | None, bool]:
    """The monitor, if any row came, and whether Ctrl-C ended the watch."""
    status = None
    news = _News(report)
    ending = ""
    idle_since = time.monotonic()
    with deferred_interrupts() as interrupt:
        try:
            while not ending:
                piece = next(pieces)
                if piece is not None:
                    if status is None:
                        status = LogMonitor(piece, growing=True, **options)
                    else:
                        status.extend(piece)
                    news.last_row_time = time.time()
                    idle_since = time.monotonic()
                now = time.monotonic()
                if piece is not None and status is not None and standing_verdict(status):
                    ending = "The monitor has its verdict."
                elif interrupt.is_set():
                    ending = "The monitor was interrupted."
                elif idle is not None and now - idle_since > idle:
                    ending = f"No row came for {idle:g} seconds."
                elif now >= news.due:
                    news.tell(status)
                    idle_since += time.monotonic() - now  # drawing is not idling
        except InputError as error:
            if news.has_page:
                news.end(None, "An error stopped the monitor.", ["The log is no longer followed.", str(error)])
            raise
        news.end(status, ending)
    return status, interrupt.is_set()
