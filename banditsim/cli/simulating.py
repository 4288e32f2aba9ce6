"""What `run` and `replay` share: their options, and a run or a study from start to output."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer import Option

from banditsim.cli.destination import RUN_CHECKPOINT, STUDY_CHECKPOINT, Destination
from banditsim.cli.terminal import complain, progress_bar
from banditsim.errors import InputError, check_count

if TYPE_CHECKING:
    from banditsim.studies.study import Study
    from banditsim.worlds import World

AgentName = Annotated[
    str | None, Option("--agent", metavar="ucb|ts|eg|MODULE:CLASS", help="The agent.  [default: ucb]")
]
AgentSettings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="An option of the agent, such as epsilon=0.1 or clipping=none."),
]
Steps = Annotated[int | None, Option(help="Decisions in a run.  [default: 2000]")]
RunSeed = Annotated[int | None, Option(help="Seed of every random choice.  [default: 0]")]
Replications = Annotated[int | None, Option(help="Repeat the run, and report how often the intervals cover.")]
Jobs = Annotated[int | None, Option(help="Processes for replications.  [default: all cores]")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run replications on this Dask scheduler.")]
MeanDelay = Annotated[float | None, Option(metavar="MEAN", help="Mean delay of a reward, in steps.")]
Batch = Annotated[int | None, Option(metavar="SIZE", help="Take in rewards after every SIZE decisions.")]
Noise = Annotated[float | None, Option(help="Standard deviation of the noise in rewards.")]
StopBelow = Annotated[float | None, Option(metavar="V", help="Stop for futility once V is out of reach.")]
StopAbove = Annotated[float | None, Option(metavar="V", help="Stop for success once V is surely passed.")]
RunLevel = Annotated[float | None, Option(help="Confidence level of every interval.  [default: 0.95]")]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="Folder for the summary, the report and the tables behind them.")
]
NoLog = Annotated[bool, Option("--no-log", help="Keep no log or trace, so that memory stays flat.")]
Resume = Annotated[bool, Option("--resume", help="Continue the results in --out.")]
OpenMLServer = Annotated[str | None, Option("--openml-server", metavar="URL", help="An OpenML server to use.")]

INTERRUPTED = 130


def given(**options: Any) -> dict[str, Any]:
    """The options that the user typed, so that the library's defaults hold for the rest."""
    return {name: value for name, value in options.items() if value is not None}


def agent_options(settings: list[str] | None) -> dict[str, Any]:
    """NAME=VALUE pairs, read as TOML so that numbers, booleans and tables work; anything else is a word."""
    import tomllib

    options: dict[str, Any] = {}
    for setting in settings or ():
        name, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, not {setting!r}.")
        try:
            parsed = tomllib.loads(f"value = {value}")["value"]
        except tomllib.TOMLDecodeError:
            parsed = value
        outer, _, inner = name.strip().replace("-", "_").partition(".")
        earlier = options.get(outer)
        options[outer] = {**(earlier if isinstance(earlier, dict) else {}), inner: parsed} if inner else parsed
    return options


def named_agent(name: str | None, settings: list[str] | None) -> Any:
    from banditsim.agents.loading import load_agent

    return load_agent(name or "ucb", **agent_options(settings))


@dataclass(frozen=True)
class Workers:
    """Who runs replications."""

    jobs: int | None
    scheduler: str | None

    def refuse_for_one_run(self) -> None:
        if self.scheduler is not None:
            raise InputError("--scheduler shares out replications. Add --replications.")
        if self.jobs not in (None, -1):
            check_count("jobs", self.jobs)


def simulate_once(world: "World", agent: Any, options: dict[str, Any], to: Destination, *, no_log: bool) -> None:
    from banditsim.online.interrupts import Interrupted
    from banditsim.online.simulation.simulator import simulate

    to.claim(RUN_CHECKPOINT)
    log = (not no_log and to.has_report) or options.get("variance") == "published"
    try:
        with progress_bar("Simulating") as progress:
            run = simulate(world, agent, log=log, progress=progress, **to.saving(RUN_CHECKPOINT), **options)
    except Interrupted as interruption:
        run = interruption.run
    with to.replacing(RUN_CHECKPOINT):
        if to.out is not None:
            run.save(to.out, overwrite=True)
    to.show(run)
    if run.interrupted:
        _give_up(f"Interrupted after {run.steps:,} steps.", to)


def _give_up(message: str, to: Destination) -> NoReturn:
    complain(message + (" Add --resume to go on." if to.out else ""))
    raise typer.Exit(INTERRUPTED)


def run_study(study: "Study", workers: Workers, to: Destination) -> None:
    from banditsim.studies.study import StudyInterrupted

    to.claim(STUDY_CHECKPOINT)
    if study.looks is None and not to.has_report:  # only charts and files show the earlier looks
        study = replace(study, looks=())
    try:
        with progress_bar("Replicating") as progress:
            result = study.run(**vars(workers), progress=progress, **to.saving(STUDY_CHECKPOINT))
    except StudyInterrupted as interruption:
        _give_up(str(interruption), to)
    with to.replacing(STUDY_CHECKPOINT):
        if to.out is not None:
            result.save(to.out, overwrite=True)
    to.show(result)


def simulate_or_replicate(
    world: "World",
    agent: Any,
    options: dict[str, Any],
    to: Destination,
    *,
    replications: int | None,
    workers: Workers,
    no_log: bool,
) -> None:
    if replications is None:
        workers.refuse_for_one_run()
        simulate_once(world, agent, options, to, no_log=no_log)
        return
    from banditsim.studies.settings import Setting
    from banditsim.studies.study import Study

    run_study(Study([Setting.of({}, {"world": world, "agent": agent, **options})], replications), workers, to)
