"""`banditsim monitor`: intervals and a verdict for an experiment that runs elsewhere."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from banditsim.cli import options as shared
from banditsim.cli.simulating import INTERRUPTED, Model, StopAbove, StopBelow, StopWinner, given
from banditsim.cli.terminal import complain, show
from banditsim.errors import InputError
from banditsim.outputs import check_outputs, write_text

if TYPE_CHECKING:
    from banditsim.data.log import Log
    from banditsim.online.logs.monitor import LogMonitor

EXIT_CODES = {None: 0, "success": 10, "futility": 11, "baseline": 12, "precision": 13, "drift": 14}
EXIT_CODES |= {"winner": 15, "no_winner": 15, "guardrail": 16}
_NEWS_SECONDS = 2.0
_PATIENCE = 10  # rows are read for this many times as long as the page last took to draw


def _bounds(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"--bounds takes LOW,HIGH, not {text!r}.") from None


def _exploration(text: str) -> str | float:
    try:
        return float(text)
    except ValueError:
        return text


def _guardrails(above: list[str] | None, below: list[str] | None) -> dict[str, dict[str, float]]:
    limits: dict[str, dict[str, float]] = {}
    for side, texts in (("above", above), ("below", below)):
        for text in texts or ():
            column, _, limit = text.rpartition("=")
            try:
                limits.setdefault(column, {})[side] = float(limit if column else "")
            except ValueError:
                raise InputError(f"--guardrail-{side} takes COL=V, such as returned=0.1, not {text!r}.") from None
    return limits


@shared.reads_a_log
def monitor(
    log: Annotated[Path, Argument(help="The experiment's log.")],
    *,
    reading: shared.Reading,
    exploration: Annotated[
        str,
        Option(metavar="share|logistic|NUMBER", help="Model the chance of exploring, where no propensity is logged."),
    ] = "exact",
    model: Model = None,
    stop_below: StopBelow = None,
    stop_above: StopAbove = None,
    baseline: Annotated[str | None, Option(metavar="ACTION", help="Stop once this action is surely beaten.")] = None,
    stop_winner: StopWinner = False,
    margin: Annotated[
        float | None, Option(metavar="M", help="A winner may be within M of the best; a baseline must be beaten by M.")
    ] = None,
    guardrail_above: Annotated[
        list[str] | None, Option(metavar="COL=V", help="Stop once this column's mean is surely above V.")
    ] = None,
    guardrail_below: Annotated[list[str] | None, Option(metavar="COL=V", help="The same, for below V.")] = None,
    precision: Annotated[float | None, Option(metavar="R", help="Stop once the value is known to within R.")] = None,
    drift: Annotated[bool, Option("--drift", help="Stop when rewards change.")] = False,
    bounds: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="The range of possible rewards, such as 0,1 or 0,inf.")
    ] = None,
    sequence: Annotated[str, Option(metavar="asymptotic|finite", help="finite needs --bounds.")] = "asymptotic",
    warmup: Annotated[int | None, Option(help="First rows, which only train the model.  [default: 30]")] = None,
    half_life: Annotated[float | None, Option(metavar="ROWS", help="Forget old rows in the model.")] = None,
    default_reward: Annotated[float | None, Option(metavar="V", help="The reward of rows that have none.")] = None,
    discard_pending: Annotated[bool, Option("--discard-pending", help="Drop rows that have no reward.")] = False,
    follow: Annotated[
        bool, Option("--follow", help="Read new rows until a verdict, and exit with its code: 10 to 16.")
    ] = False,
    idle: Annotated[
        float | None, Option(metavar="SECONDS", help="With --follow, end after this long with no row.")
    ] = None,
    level: shared.Level = 0.95,
    report: shared.Report = None,
    as_json: shared.Json = False,
    overwrite: shared.Overwrite = False,
) -> None:
    """Give DREAM intervals and a stop-or-continue verdict from an experiment's log."""
    from banditsim.data.logs.reading import read_log
    from banditsim.data.streaming import follow_log
    from banditsim.online import monitors
    from banditsim.online.logs.monitor import LogMonitor

    check_outputs([report], overwrite=overwrite, inputs=[log])
    guardrails = _guardrails(guardrail_above, guardrail_below)
    reading |= given(metrics=list(guardrails) or None)
    reading |= {"need_propensity": exploration == "exact", "allow_pending": True}
    if margin is not None and baseline is None and not stop_winner:
        raise InputError("--margin needs --stop-winner or --baseline.")
    watching = [
        *([] if baseline is None else [monitors.Baseline(baseline, **given(margin=margin))]),
        *([monitors.Winner(**given(margin=margin))] if stop_winner else []),
        *(monitors.Guardrail(column, **limits) for column, limits in guardrails.items()),
        *([] if precision is None else [monitors.Precision(precision)]),
        *([monitors.Drift()] if drift else []),
    ]
    options = given(stop_below=stop_below, stop_above=stop_above, bounds=_bounds(bounds), default_reward=default_reward)
    options |= given(model=model, warmup=warmup, half_life=half_life, level=level, sequence=sequence, monitors=watching)
    options |= {"exploration": _exploration(exploration), "discard_pending": discard_pending}
    if not follow:
        show(LogMonitor(read_log(log, **reading), **options), as_json=as_json, report=report)
        return
    pieces = follow_log(log, wait_for_rewards=default_reward is None and not discard_pending, **reading)
    status, interrupted = _follow(pieces, options, idle, report)
    if status is not None:
        show(status, as_json=as_json, report=report)
    elif not interrupted:
        raise InputError(f"{log} got no rows to monitor in {idle:g} seconds.")
    raise typer.Exit(INTERRUPTED if interrupted or status is None else EXIT_CODES[status.stopped])


def _follow(
    pieces: Iterator["Log | None"], options: dict[str, Any], idle: float | None, report: Path | None
) -> tuple["LogMonitor | None", bool]:
    from banditsim.online.interrupts import deferred_interrupts
    from banditsim.online.logs.monitor import LogMonitor

    status, told, due, fed_at = None, -1, 0.0, time.monotonic()
    with deferred_interrupts() as interrupt, _ending_page(report):
        for piece in pieces:
            if piece is not None:
                if status is None:
                    status, due = LogMonitor(piece, growing=True, **options), 0.0
                else:
                    status.extend(piece)
                fed_at = time.monotonic()
            now = time.monotonic()
            if interrupt.is_set() or (status and status.stopped) or (idle is not None and now - fed_at > idle):
                break
            if (steps := status.steps if status else 0) > told and now >= due:
                _tell(status, report)
                told, due = steps, now + max(_NEWS_SECONDS, _PATIENCE * (time.monotonic() - now))
                fed_at += time.monotonic() - now  # drawing is not idling
    return status, interrupt.is_set()


def _tell(status: "LogMonitor | None", report: Path | None) -> None:
    if status is not None:
        complain(f"{status.steps:,} rows: continue. Value so far {status.sequence}.")
        for warning in status.warnings if status.scored >= 50 else ():
            complain(f"Warning: {warning}")
    if report is not None:
        from banditsim.report.document import Document
        from banditsim.report.html import page

        document = (
            Document("Monitored log", ["Waiting for the log's first rows."]) if status is None else status.document()
        )
        write_text(report, page(document, refresh=_NEWS_SECONDS))


@contextmanager
def _ending_page(report: Path | None) -> Iterator[None]:
    """An open page must not go on saying "continue" once an error has ended the watch."""
    before = report is not None and report.exists() and report.stat().st_mtime_ns
    try:
        yield
    except InputError as error:
        if report is not None and report.exists() and report.stat().st_mtime_ns != before:
            from banditsim.report.document import Document
            from banditsim.report.html import page

            write_text(report, page(Document("Monitored log", ["The log is no longer followed."], [str(error)])))
        raise
