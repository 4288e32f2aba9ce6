"""`banditsim monitor`: intervals and a verdict for an experiment that runs elsewhere."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from banditsim.cli import options as shared
from banditsim.cli import simulating as sim
from banditsim.cli.simulating import given
from banditsim.cli.terminal import show
from banditsim.errors import InputError
from banditsim.outputs import check_outputs

EXIT_CODES = {
    None: 0,
    "success": 10,
    "futility": 11,
    "baseline": 12,
    "precision": 13,
    "drift": 14,
    "winner": 15,
    "no_winner": 15,
    "guardrail": 16,
    "horizon": 17,
}


def _number_or_word(text: str) -> str | float:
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
    model: Annotated[
        str | None,
        Option(metavar="ridge|flexible", help="The reward model.  [default: that of a banditsim log, or else ridge]"),
    ] = None,
    stop_below: sim.StopBelow = None,
    stop_above: sim.StopAbove = None,
    baseline: Annotated[str | None, Option(metavar="ACTION", help="Stop once this action is surely beaten.")] = None,
    stop_winner: sim.StopWinner = False,
    control: sim.Control = None,
    any_better: sim.AnyBetter = False,
    horizon: sim.Horizon = None,
    margin: Annotated[
        float | None, Option(metavar="M", help="A winner may be within M of the best; a baseline must be beaten by M.")
    ] = None,
    guardrail_above: Annotated[
        list[str] | None, Option(metavar="COL=V", help="Stop once this column's mean is surely above V.")
    ] = None,
    guardrail_below: Annotated[list[str] | None, Option(metavar="COL=V", help="The same, for below V.")] = None,
    precision: Annotated[float | None, Option(metavar="R", help="Stop once the value is known to within R.")] = None,
    drift: Annotated[bool, Option("--drift", help="Stop when rewards change.")] = False,
    bounds: sim.Bounds = None,
    sequence: sim.SequenceKind = None,
    warmup: Annotated[
        int | None, Option(help="First rows, which only train the model.  [default: as in a banditsim log, or 30]")
    ] = None,
    half_life: Annotated[
        str | None,
        Option(
            metavar="auto|none|ROWS",
            help="How the model forgets old rows. auto does so when rewards change.  "
            "[default: as in a banditsim log, or auto]",
        ),
    ] = None,
    default_reward: Annotated[float | None, Option(metavar="V", help="The reward of rows that have none.")] = None,
    discard_pending: Annotated[bool, Option("--discard-pending", help="Drop rows that have no reward.")] = False,
    follow: Annotated[
        bool,
        Option(
            "--follow",
            help="Read new rows until a verdict, and exit with its code: 10 success, 11 futility, 12 baseline, "
            "13 precision, 14 drift, 15 a winner or none better than the control, 16 guardrail, 17 horizon.",
        ),
    ] = False,
    idle: Annotated[
        float | None, Option(metavar="SECONDS", help="With --follow, end after this long with no row.")
    ] = None,
    level: shared.Level = 0.95,
    report: shared.Report = None,
    as_json: shared.Json = False,
    overwrite: shared.Overwrite = False,
) -> None:
    """Say whether an experiment can stop, from its log. It is safe to look at any time."""
    from banditsim.cli.following import follow_until_verdict, standing_verdict
    from banditsim.data.logs.reading import read_log
    from banditsim.data.streaming import follow_log
    from banditsim.online.logs.monitor import LogMonitor

    check_outputs([report], overwrite=overwrite, inputs=[log])
    guardrails = _guardrails(guardrail_above, guardrail_below)
    reading |= given(metrics=list(guardrails) or None)
    reading |= {"need_propensity": exploration == "exact", "allow_pending": True}
    comparison = sim.comparison_flags(stop_winner, control, any_better, horizon)
    others = given(baseline=baseline, guardrails=guardrails, precision=precision, drift=drift)
    options = given(
        monitors=_monitors(comparison, others, margin),
        stop_below=stop_below,
        stop_above=stop_above,
        bounds=sim.bounds_of(bounds),
        sequence=sequence,
        level=level,
        model=model,
        warmup=warmup,
        half_life=None if half_life is None else _number_or_word(half_life),
        exploration=_number_or_word(exploration),
        default_reward=default_reward,
        discard_pending=discard_pending,
    )
    if not follow:
        show(LogMonitor(read_log(log, **reading), **options), as_json=as_json, report=report)
        return
    pieces = follow_log(log, wait_for_rewards=default_reward is None and not discard_pending, **reading)
    status, interrupted = follow_until_verdict(pieces, options, idle, report)
    if status is not None:
        show(status, as_json=as_json)
    elif not interrupted:
        raise InputError(f"{log} got no rows to monitor in {idle:g} seconds.")
    raise typer.Exit(sim.INTERRUPTED if interrupted or status is None else EXIT_CODES[standing_verdict(status)])


def _monitors(comparison: dict[str, Any], others: dict[str, Any], margin: float | None) -> list[Any]:
    """As a scenario file would give them, but here one margin serves both a winner and a baseline."""
    from dataclasses import replace

    from banditsim.online.monitors import Baseline, Winner
    from banditsim.settings.parts import PartBuilder

    monitors = PartBuilder(None, False).monitors(comparison | {"monitors": comparison.get("monitors", {}) | others})
    if margin is None:
        return monitors
    if not any(isinstance(each, Baseline | Winner) for each in monitors):
        raise InputError("--margin needs --stop-winner or --baseline.")
    return [replace(each, margin=margin) if isinstance(each, Baseline | Winner) else each for each in monitors]
