"""A page that keeps itself up to date, whether it is served or is a file that a command writes again and again."""

import base64
import hashlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from banditsim.report.document import Document, Section, State
from banditsim.report.html import Picture, pictures_of, render, source_of

_PATIENCE = 10  # what was drawn is kept for this many times as long as it took


def content_policy() -> str:
    """The header that lets a served page run its own script and load its own address, and nothing else."""
    digest = base64.b64encode(hashlib.sha256(source_of("live.js").encode()).digest()).decode()
    return (
        f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'; "
        "frame-src 'self'; frame-ancestors 'self'"
    )


class LivePage:
    """Drawing takes far longer than a decision, so viewers share the figures and charts, and those are paced.

    seconds: between two looks of an open page.
    source: who writes it, such as "the service".
    """

    def __init__(self, seconds: float, source: str) -> None:
        self._seconds = seconds
        self._source = source
        self._lock = threading.Lock()
        self._document = Document("", [])
        self._pictures: list[Picture] = []
        self._drawn: Sequence[Section] = ()  # the tables that go with the pictures
        self._document_due = 0.0
        self._pictures_due = 0.0

    def html(
        self,
        document: Callable[[], Document],
        *,
        trouble: Sequence[str] = (),
        last_event: tuple[str, float | None] = ("", None),
        ending: str = "",
    ) -> str:
        """The page as it stands.

        trouble: sentences that go before the verdict, and turn the page red.
        last_event: a noun such as "decision", and when the latest came.
        ending: why nothing is watched any more, on the last page.
        """
        with self._lock:
            self._update(document, is_last=bool(ending))
            shown = self._document
            pictures = self._pictures
        verdict_state = shown.state
        if trouble:
            shown = replace(shown, state=State("harm", "Needs attention"))
        event, event_time = last_event
        live = {
            "seconds": self._seconds,
            "source": self._source,
            "written": time.time(),
            "event": event,
            "event_time": event_time,
            "ending": ending,
            "trouble": trouble,
            "verdict_state": verdict_state,
        }
        return render("page.jinja", shown, pictures, live=live)

    def _update(self, document: Callable[[], Document], *, is_last: bool) -> None:
        started = time.monotonic()
        if started < self._document_due and not is_last:
            return
        earlier = self._document
        self._document = document()
        written = time.monotonic()
        self._document_due = started + min(_PATIENCE * (written - started), self._seconds)
        is_due = written >= self._pictures_due or self._document.state != earlier.state
        if is_last or (is_due and self._document.sections != self._drawn):
            self._drawn = self._document.sections
            processor_time = time.thread_time()
            self._pictures = pictures_of(self._document)
            self._pictures_due = written + _PATIENCE * (time.thread_time() - processor_time)
