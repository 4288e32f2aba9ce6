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
    from banditsim.studies.grid import Setting
    from banditsim.studies.scenario import Scenario

AgentName = Annotated[
    str | None, Option("--agent", metavar="ucb|ts|eg|ab|toptwo|MODULE:CLASS", help="The agent.  [default: ucb]")
]
Model = Annotated[
    str | None, Option("--model", metavar="ridge|flexible", help="The agent's reward model.  [default: ridge]")
]
AgentSettings = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="NAME=VALUE",
        help="An option of the agent, such as epsilon=0.1, half_life=auto (or none, or a number of rows) "
        "or clipping=earn.",
    ),
]
Steps = Annotated[int | None, Option(help="Decisions in a run.  [default: 2000, or up to --horizon]")]
RunSeed = Annotated[int | None, Option(help="Seed of every random choice.  [default: 0]")]
Replications = Annotated[int | None, Option(help="Repeat the run, and report how often the intervals cover.")]
Jobs = Annotated[int | None, Option(help="Processes for replications.  [default: all cores]")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run replications on this Dask scheduler.")]
MeanDelay = Annotated[float | None, Option(metavar="MEAN", help="Mean delay of a reward, in steps.")]
Batch = Annotated[int | None, Option(metavar="SIZE", help="Take in rewards after every SIZE decisions.")]
Noise = Annotated[float | None, Option(help="Standard deviation of the noise in rewards.")]
StopBelow = Annotated[float | None, Option(metavar="V", help="Stop for futility once V is out of reach.")]
StopAbove = Annotated[float | None, Option(metavar="V", help="Stop for success once V is surely passed.")]
StopWinner = Annotated[bool, Option("--stop-winner", help="Stop once one action is surely the best.")]
Control = Annotated[
    str | None, Option(metavar="ACTION", help="Compare every action with this one. It implies --stop-winner.")
]
AnyBetter = Annotated[
    bool, Option("--any-better", help="Stop once any action surely beats --control, even if it may not be the best.")
]
Horizon = Annotated[
    int | None,
    Option(
        metavar="N",
        help="The most decisions that the test will take. Saying so brings a verdict from far fewer. It implies "
        "--stop-winner, unless there is a baseline.",
    ),
]
Bounds = Annotated[
    str | None, Option(metavar="LOW,HIGH", help="The range of possible outcomes in the log, such as 0,1 or 0,inf.")
]
SequenceKind = Annotated[
    str | None,
    Option(
        "--sequence",
        metavar="asymptotic|finite",
        help="finite uses no normal approximation, and needs rewards with known bounds.  [default: asymptotic]",
    ),
]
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


def bounds_of(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"--bounds takes LOW,HIGH, not {text!r}.") from None


def comparison_flags(stop_winner: bool, control: str | None, any_better: bool, horizon: int | None) -> dict[str, Any]:
    """The flags on comparing actions, as the keys of a scenario file."""
    keys = given(control=control, horizon=horizon)
    if stop_winner or any_better:
        keys["monitors"] = {"winner": {"best": False} if any_better else {}}
    return keys


def flags_table(agent: str | None, model: str | None, settings: list[str] | None, **keys: Any) -> dict[str, Any]:
    """What the user typed, nested as the keys of a scenario file are."""
    keys["agent"] = given(name=agent) | agent_options(settings) | given(model=model)
    return {key: value for key, value in given(**keys).items() if value != {}}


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


def _simulate(setting: "Setting", to: Destination, *, no_log: bool) -> None:
    from banditsim.online.interrupts import Interrupted
    from banditsim.online.simulation.simulator import simulate

    to.claim(RUN_CHECKPOINT)
    log = (not no_log and to.has_report) or setting.options.get("variance") == "published"
    options = {"steps": setting.steps, "log": log, **setting.options}
    if not options.get("processes") or to.resume:  # a SimPy process cannot be saved
        options |= to.saving(RUN_CHECKPOINT)
    try:
        with progress_bar("Simulating") as progress:
            run = simulate(setting.world, setting.agent, progress=progress, **options)
    except Interrupted as interruption:
        run = interruption.run
    with to.replacing(RUN_CHECKPOINT if "checkpoint" in options else None):
        if to.out is not None:
            run.save(to.out, overwrite=True)
    to.show(run)
    if run.interrupted:
        _give_up(f"Interrupted after {run.steps:,} steps.", to)


def _give_up(message: str, to: Destination) -> NoReturn:
    complain(message + (" Add --resume to go on." if to.out else ""))
    raise typer.Exit(INTERRUPTED)


def _replicate(study: "Scenario", workers: Workers, to: Destination) -> None:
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
            result.write_files(to.out)
    to.show(result)


def run_scenario(scenario: "Scenario", workers: Workers, to: Destination, *, as_study: bool, no_log: bool) -> None:
    """One setting with one replication is a single run, with its log, trace and policy, unless `as_study`."""
    to = replace(to, inputs=tuple(scenario.inputs))
    if scenario.is_one_run and not as_study:
        workers.refuse_for_one_run()
        _simulate(scenario.settings[0], to, no_log=no_log)
    else:
        _replicate(scenario, workers, to)
