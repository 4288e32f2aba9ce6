"""`banditsim run`: simulate a built-in world or a scenario file."""

from typing import Annotated

from typer import Argument, Option

from banditsim.cli import options as shared
from banditsim.cli import simulating as sim
from banditsim.cli.destination import Destination
from banditsim.errors import InputError


def run(
    source: Annotated[
        str, Argument(help="cosine, regions, sea, linear, clicks, rates, catalogue, or a scenario .toml file.")
    ],
    agent: sim.AgentName = None,
    model: sim.Model = None,
    settings: sim.AgentSettings = None,
    steps: sim.Steps = None,
    seed: sim.RunSeed = None,
    actions: Annotated[int | None, Option(metavar="K", help="Actions of the linear world.")] = None,
    features: Annotated[
        str | None, Option(metavar="D", help="Features of the linear world; for cosine: cosines, mixed, raw or spare.")
    ] = None,
    rates: Annotated[
        str | None, Option(metavar="A,B", help="Mean reward of each action, in the clicks and rates worlds.")
    ] = None,
    noise: sim.Noise = None,
    delay: sim.MeanDelay = None,
    batch: sim.Batch = None,
    stop_below: sim.StopBelow = None,
    stop_above: sim.StopAbove = None,
    stop_winner: sim.StopWinner = False,
    control: sim.Control = None,
    any_better: sim.AnyBetter = False,
    horizon: sim.Horizon = None,
    sequence: sim.SequenceKind = None,
    level: sim.RunLevel = None,
    replications: sim.Replications = None,
    jobs: sim.Jobs = None,
    scheduler: sim.Scheduler = None,
    allow_plugins: Annotated[bool, Option("--allow-plugins", help="Let the scenario file import code.")] = False,
    openml_server: sim.OpenMLServer = None,
    out: sim.Out = None,
    no_log: sim.NoLog = False,
    report: shared.Report = None,
    as_json: shared.Json = False,
    overwrite: shared.Overwrite = False,
    resume: sim.Resume = False,
) -> None:
    """Simulate an agent in a built-in world, or run a scenario file."""
    to = Destination(out, report, as_json, overwrite, resume)
    world = sim.given(actions=actions, noise=noise, rates=None if rates is None else _numbers(rates))
    world |= sim.given(features=int(features) if features and features.isdecimal() else features)
    options = sim.given(steps=steps, seed=seed, delay=delay, batch=batch, level=level, replications=replications)
    options |= sim.given(stop_below=stop_below, stop_above=stop_above, sequence=sequence)
    options |= sim.comparison_flags(stop_winner, control, any_better, horizon)
    flags = sim.flags_table(agent, model, settings, world=world, **options)
    with to.locked():
        from banditsim.studies.building import Builder
        from banditsim.studies.scenario import read_scenario, scenario_of

        is_file = source.lower().endswith(".toml")
        if is_file:
            scenario = read_scenario(source, flags, allow_plugins=allow_plugins, openml_server=openml_server)
        elif "." in source and ":" not in source:
            raise InputError(
                f"run takes a world's name or a .toml file. For a table or a log: banditsim replay {source}"
            )
        else:
            scenario = scenario_of({"world": source}, flags, Builder(None, allow_plugins))
        as_study = replications is not None and not is_file
        sim.run_scenario(scenario, sim.Workers(jobs, scheduler), to, as_study=as_study, no_log=no_log)


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"--rates takes numbers with commas between them, such as 0.10,0.12, not {text!r}.") from None
