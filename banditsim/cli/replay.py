"""`banditsim replay`: run an agent on classification data, or against a bandit log."""

from typing import Annotated, Any

from typer import Argument, Option

from banditsim.cli import options as shared
from banditsim.cli import simulating as sim
from banditsim.cli.destination import Destination
from banditsim.errors import InputError


def _refuse(reason: str, **options: Any) -> None:
    for name in sim.given(**options):
        raise InputError(f"--{name.replace('_', '-')} {reason}.")


def replay(
    data: Annotated[str, Argument(help="A file, openml:31, openml:credit-g or river:Phishing.")],
    target: Annotated[
        str | None, Option(metavar="COL", help="Column with the class. Without it, a plain table is read as a log.")
    ] = None,
    context: shared.ContextColumns = None,
    order: Annotated[
        str | None, Option(metavar="sampled|file", help="Draw rows at random, or take each once.  [default: sampled]")
    ] = None,
    noise: sim.Noise = None,
    action: shared.ActionColumn = None,
    reward: shared.RewardColumn = None,
    cost: shared.CostColumn = None,
    propensity: shared.Propensity = None,
    decimal: shared.Decimal = None,
    agent: sim.AgentName = None,
    settings: sim.AgentSettings = None,
    steps: sim.Steps = None,
    seed: sim.RunSeed = None,
    delay: sim.MeanDelay = None,
    batch: sim.Batch = None,
    stop_below: sim.StopBelow = None,
    stop_above: sim.StopAbove = None,
    level: sim.RunLevel = None,
    replications: sim.Replications = None,
    jobs: sim.Jobs = None,
    scheduler: sim.Scheduler = None,
    openml_server: sim.OpenMLServer = None,
    out: sim.Out = None,
    no_log: sim.NoLog = False,
    report: shared.Report = None,
    as_json: shared.Json = False,
    overwrite: shared.Overwrite = False,
    resume: sim.Resume = False,
) -> None:
    """Turn classification data into a bandit stream, or replay an agent against a bandit log."""
    from banditsim.data.datasets.classification import names_its_target

    to = Destination(out, report, as_json, overwrite, resume, inputs=(data,))
    options = sim.given(steps=steps, seed=seed, stop_below=stop_below, stop_above=stop_above, level=level)
    columns = sim.given(action=action, reward=reward, cost=cost, propensity=propensity)
    chosen = sim.named_agent(agent, settings)
    if target is None and (columns or not names_its_target(data)):
        simulated = {"order": order, "noise": noise, "delay": delay, "batch": batch, "replications": replications}
        _refuse("needs classification data: name the class column with --target", **simulated, resume=resume or None)
        sim.Workers(jobs, scheduler).refuse_for_one_run()
        _replay_log(data, chosen, {**columns, "context": context, "decimal": decimal}, options, to)
        return
    from banditsim.worlds import Classification

    _refuse("names a column of a bandit log, and cannot go with --target", **columns)
    reading = sim.given(target=target, context=context, decimal=decimal, openml_server=openml_server)
    world = Classification.read(data, **reading, **sim.given(order=order, noise=noise))
    options |= sim.given(delay=delay, batch=batch)
    workers = sim.Workers(jobs, scheduler)
    sim.simulate_or_replicate(world, chosen, options, to, replications=replications, workers=workers, no_log=no_log)


def _replay_log(data: str, agent: Any, reading: dict[str, Any], options: dict[str, Any], to: Destination) -> None:
    from banditsim.data.logs.reading import read_log
    from banditsim.online.logs.replay import replay_log

    to.claim()
    try:
        log = read_log(data, **reading)
    except InputError as error:
        hint = "" if "action" in reading else " If this is classification data, name its class column with --target."
        raise InputError(f"{error}{hint}") from error
    result = replay_log(log, agent, **options)
    with to.replacing():
        if to.out is not None:
            result.write_files(to.out, overwrite=True)
    to.show(result)
