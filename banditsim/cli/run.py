"""`banditsim run`: simulate a built-in world or a scenario file."""

from typing import Annotated

from typer import Argument, Option

from banditsim.cli import options as shared
from banditsim.cli import simulating as sim
from banditsim.errors import InputError, check_choice

_WORLDS = {"cosine": "Cosine", "regions": "Regions", "sea": "Sea", "linear": "Linear", "clicks": "Clicks"}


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
    from banditsim import worlds

    to = sim.Destination(out, report, as_json, overwrite, resume)
    options = sim.given(
        steps=steps, seed=seed, delay=delay, batch=batch, stop_below=stop_below, stop_above=stop_above, level=level
    )
    shape = sim.given(
        actions=actions, features=int(features) if features and features.isdecimal() else features, noise=noise
    )
    build = getattr(worlds, _WORLDS[check_choice("The world", source, _WORLDS)])
    for name in shape.keys() - build.__init__.__kwdefaults__.keys():
        raise InputError(f"The {source} world does not take --{name}.")
    sim.simulate_once(build(**shape), sim.named_agent(agent, settings), options, to, no_log=no_log)
