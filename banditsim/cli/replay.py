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


@shared.reads_a_log
def replay(
    data: Annotated[str, Argument(help="A file, river:Phishing, openml:31, openml:task/N or openml:suite/N.")],
    target: Annotated[
        str | None, Option(metavar="COL", help="Column with the class. Without it, a plain table is read as a log.")
    ] = None,
    order: Annotated[
        str | None, Option(metavar="sampled|file", help="Draw rows at random, or take each once.  [default: sampled]")
    ] = None,
    noise: sim.Noise = None,
    *,
    reading: shared.Reading,
    agent: sim.AgentName = None,
    model: sim.Model = None,
    settings: sim.AgentSettings = None,
    steps: sim.Steps = None,
    seed: sim.RunSeed = None,
    delay: sim.MeanDelay = None,
    batch: sim.Batch = None,
    stop_below: sim.StopBelow = None,
    stop_above: sim.StopAbove = None,
    stop_winner: sim.StopWinner = False,
    control: sim.Control = None,
    any_better: sim.AnyBetter = False,
    horizon: sim.Horizon = None,
    bounds: sim.Bounds = None,
    sequence: sim.SequenceKind = None,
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
    to = Destination(out, report, as_json, overwrite, resume, inputs=(data,))
    workers = sim.Workers(jobs, scheduler)
    options = sim.given(steps=steps, seed=seed, level=level, sequence=sequence)
    options |= sim.given(stop_below=stop_below, stop_above=stop_above)
    comparison = sim.comparison_flags(stop_winner, control, any_better, horizon)
    flags = sim.flags_table(agent, model, settings, **options, **comparison)
    of_any_table = {name: reading[name] for name in ("context", "exclude", "decimal") if name in reading}
    columns = {name: value for name, value in reading.items() if name not in of_any_table}
    world = sim.given(order=order, noise=noise)
    study = sim.given(delay=delay, batch=batch, replications=replications)
    with to.locked():
        from banditsim.data.datasets.classification import names_its_target
        from banditsim.settings.tables import spelled_out
        from banditsim.studies.building import Builder
        from banditsim.studies.scenario import scenario_of

        builder = Builder(None, False, openml_server=openml_server)
        if target is None and (columns or not names_its_target(data)):
            reason = "needs classification data: name the class column with --target"
            _refuse(reason, **world, **study, resume=resume or None)
            workers.refuse_for_one_run()
            tables = spelled_out(flags)
            options |= sim.given(monitors=builder.monitors(tables), bounds=sim.bounds_of(bounds))
            _replay_log(data, builder.agent(tables.get("agent", {}), {}), reading, options, to)
            return
        _refuse("is for a bandit log, and cannot go with --target", **columns, bounds=bounds)
        world |= of_any_table | sim.given(data=data, target=target)
        scenario = scenario_of({"world": world}, flags | study, builder)
        as_study = replications is not None or bool(scenario.settings[0].labels)
        sim.run_scenario(scenario, workers, to, as_study=as_study, no_log=no_log)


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
