"""`banditsim run`: simulate a built-in world or a scenario file."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Option

from banditsim.cli import options as shared
from banditsim.cli import simulating as sim
from banditsim.cli.destination import Destination


def run(
    source: Annotated[str, Argument(help="cosine, regions, sea, linear, clicks, or a scenario .toml file.")],
    agent: sim.AgentName = None,
    settings: sim.AgentSettings = None,
    steps: sim.Steps = None,
    seed: sim.RunSeed = None,
    actions: Annotated[int | None, Option(metavar="K", help="Actions of the linear world.")] = None,
    features: Annotated[
        str | None, Option(metavar="D", help="Features of the linear world; for cosine: cosines, mixed, raw or spare.")
    ] = None,
    noise: sim.Noise = None,
    delay: sim.MeanDelay = None,
    batch: sim.Batch = None,
    stop_below: sim.StopBelow = None,
    stop_above: sim.StopAbove = None,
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
    to, workers = Destination(out, report, as_json, overwrite, resume), sim.Workers(jobs, scheduler)
    options = sim.given(
        steps=steps, seed=seed, delay=delay, batch=batch, stop_below=stop_below, stop_above=stop_above, level=level
    )
    shape = sim.given(
        actions=actions, features=int(features) if features and features.isdecimal() else features, noise=noise
    )
    if source.lower().endswith(".toml"):
        from banditsim.studies.scenario import read_scenario

        tables = {"world": shape, "agent": sim.given(name=agent) | sim.agent_options(settings)}
        flags = options | sim.given(replications=replications) | {key: keys for key, keys in tables.items() if keys}
        scenario = read_scenario(source, flags, allow_plugins=allow_plugins, openml_server=openml_server)
        _run_scenario(scenario, workers, replace(to, inputs=tuple(scenario.inputs)), no_log=no_log)
        return
    from banditsim.studies.building import built_in_world

    world, chosen = built_in_world(source, shape, prefix="--"), sim.named_agent(agent, settings)
    sim.simulate_or_replicate(world, chosen, options, to, replications=replications, workers=workers, no_log=no_log)


def _run_scenario(scenario: Any, workers: sim.Workers, to: Destination, *, no_log: bool) -> None:
    if scenario.is_one_run:
        workers.refuse_for_one_run()
        only = scenario.settings[0]
        sim.simulate_once(only.world, only.agent, {"steps": only.steps, **only.options}, to, no_log=no_log)
    else:
        sim.run_study(scenario, workers, to)
