"""`banditsim plan`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from banditsim.cli import options
from banditsim.cli.terminal import progress_bar, show
from banditsim.data.shares import parse_share
from banditsim.errors import InputError
from banditsim.outputs import check_outputs


def _rates(text: str) -> dict[Any, float]:
    parts = [part.rpartition("=") for part in text.split(",")]
    rates = {}
    for at, (name, _, typed) in enumerate(parts):
        if (rate := parse_share(typed)) is None:
            raise InputError(f"--rates takes numbers such as 0.10,0.12 or old=10%,new=12%, not {text!r}.")
        rates[name.strip() or at] = rate
    if len(rates) < len(parts):
        raise InputError(f"--rates names an action twice: {text!r}.")
    return rates


@options.reads_a_log
def plan(
    log: Annotated[
        Path | None, Argument(metavar="[LOG]", help="The log of a pilot, or of a past experiment like this one.")
    ] = None,
    rates: Annotated[
        str | None, Option(metavar="0.10,0.12", help="Each action's rate, in place of a log. Or old=0.10,new=0.12.")
    ] = None,
    lift: Annotated[
        str | None,
        Option(
            metavar="5%|0.01",
            help="The improvement worth finding: a percentage of the control's mean, or an amount. With it, one rate "
            "will do. Without it, a log is planned for as observed, and for half of that.",
        ),
    ] = None,
    per_day: Annotated[
        float | None, Option(metavar="N", help="Decisions a day. By default, those of a log with dates, or else 1000.")
    ] = None,
    delay_days: Annotated[float, Option(metavar="D", help="Days until a reward is known.")] = 0.0,
    update_days: Annotated[float, Option(metavar="D", help="Days between updates; 0 for at once.")] = 1.0,
    max_days: Annotated[float, Option(metavar="M", help="The longest that the experiment may run.")] = 28,
    control: Annotated[str | None, Option(metavar="ACTION", help="The action that stays unless it is beaten.")] = None,
    best: Annotated[
        bool | None,
        Option(
            "--best/--any-better",
            help="Find the best action, or any that beats --control. By default the best, unless several beat the "
            "control and the days are too few to tell them apart.",
        ),
    ] = None,
    effect: Annotated[float, Option(metavar="SCALE", help="Multiply the differences between actions.")] = 1.0,
    margin: Annotated[float, Option(help="A difference that is too small to matter.")] = 0.0,
    designs: Annotated[
        str | None, Option(metavar="A,B", help="Any of ab_fixed, ab, toptwo, ts and ts_context.")
    ] = None,
    sticky: Annotated[bool | None, Option(help="Keep each unit on one action. By default, if the log did.")] = None,
    replications: Annotated[int | None, Option(help="Runs of each design. By default 30 to 640.")] = None,
    *,
    reading: options.Reading,
    level: options.Level = 0.95,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    report: options.Report = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Say which design to run, for how long, and with what settings."""
    from banditsim.planning import plan as planning

    check_outputs([report], overwrite=overwrite, inputs=[log])
    with progress_bar("Simulating the designs") as progress:
        result = planning.plan(
            log,
            rates=None if rates is None else _rates(rates),
            lift=lift,
            per_day=per_day,
            delay_days=delay_days,
            update_days=update_days,
            max_days=max_days,
            control=control,
            best=best,
            effect=effect,
            margin=margin,
            designs=None if designs is None else designs.replace(",", " ").split(),
            sticky=sticky,
            replications=replications,
            level=level,
            seed=seed,
            progress=progress,
            **reading,
        )
    show(result, as_json=as_json, report=report)
