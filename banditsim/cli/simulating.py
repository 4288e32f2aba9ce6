"""What `run` and `replay` share: their options, and one simulated run from start to output."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from banditsim.cli.terminal import complain, progress_bar, show
from banditsim.errors import InputError
from banditsim.outputs import check_outputs

if TYPE_CHECKING:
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
Out = Annotated[Path | None, Option(metavar="DIR", help="Folder for the summary, report, log, trace and policy.")]
NoLog = Annotated[bool, Option("--no-log", help="Keep no log or trace, so that memory stays flat.")]
Resume = Annotated[bool, Option("--resume", help="Continue the results in --out.")]
OpenMLServer = Annotated[str | None, Option("--openml-server", metavar="URL", help="An OpenML server to use.")]

CHECKPOINT = "checkpoint.npz"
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
class Destination:
    """Where a command's results go."""

    out: Path | None
    report: Path | None
    as_json: bool
    overwrite: bool
    resume: bool = False
    inputs: tuple[str, ...] = ()

    def claim(self, names: tuple[str, ...]) -> None:
        """Refuse, before any work, to write these files of `out` and the report if that would fail or lose results."""
        if self.resume and (self.out is None or self.overwrite):
            raise InputError("--resume continues the results in --out DIR, and cannot go with --overwrite.")
        paths = [self.out / name for name in names] if self.out else []
        if self.resume and not (self.out / CHECKPOINT).exists():  # type: ignore[operator]
            check_outputs(paths, overwrite=False)
        report = [] if self.report in paths else [self.report]
        check_outputs([*paths, *report], overwrite=self.overwrite or self.resume, inputs=self.inputs)


def simulate_once(world: "World", agent: Any, options: dict[str, Any], to: Destination, *, no_log: bool) -> None:
    from banditsim.online.interrupts import Interrupted
    from banditsim.online.run import RUN_FILES
    from banditsim.online.simulator import simulate

    to.claim((*RUN_FILES, CHECKPOINT))
    log = not no_log and (to.out is not None or to.report is not None)
    saving = {"checkpoint": to.out / CHECKPOINT, "resume": to.resume, "overwrite": to.overwrite} if to.out else {}
    try:
        with progress_bar("Simulating") as progress:
            run = simulate(world, agent, log=log, progress=progress, **saving, **options)
    except Interrupted as interruption:
        run = interruption.run
    if to.out is not None:
        run.save(to.out, overwrite=True)
    show(run, as_json=to.as_json, report=to.report)
    if to.out is not None:
        complain(f"Results are in {to.out}; open {to.out / 'report.html'}.")
    if run.interrupted:
        complain(f"Interrupted after {run.steps:,} steps." + (" Add --resume to go on." if to.out else ""))
        raise typer.Exit(INTERRUPTED)
