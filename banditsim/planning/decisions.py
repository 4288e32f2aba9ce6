"""Runs that are simulated decision by decision, for designs to which it matters who each visitor is."""

from collections.abc import Callable

import numpy as np

from banditsim.online.simulation.replicate import run_replications
from banditsim.online.timing import Delay
from banditsim.planning.designs import FEWEST_RUNS, NO_VERDICT, Question, Runs, Schedule
from banditsim.planning.outcomes import action_values
from banditsim.worlds.base import World

_BUDGET = 3e6  # steps for one design
_BATCH = 10  # runs between two looks at the budget
_SETTING_UP = 5_000  # steps that take as long as starting a run
_MOST_RUNS = 400


def runs_by_decision(
    world: World,
    agent: str,
    schedule: Schedule,
    question: Question,
    *,
    sticky: bool,
    replications: int | None,
    seed: int,
    tick: Callable[[float], None],
) -> Runs:
    """Run an agent until `Winner` stops it, as often as the budget allows. With features, it ships its policy."""
    budget = _BUDGET / max(len(world.actions) * (len(world.features) + 3) / 12, 1)
    most = replications or _MOST_RUNS
    least = replications or FEWEST_RUNS
    tables = []
    done = 0
    spent = 0.0
    while done < least or (done < most and spent < budget):
        batch = range(done, min(done + _BATCH, most))
        table = run_replications(
            world,
            agent,
            batch,
            steps=schedule.answered,
            batch=schedule.batch,
            delay=Delay(schedule.delay, "fixed"),
            monitors=[question.monitor(world.actions, schedule.answered)],
            level=question.level,
            sticky=sticky,
            seed=seed,
            figures=(),
            truth=bool(world.features),
            arms=True,
        )
        tables.append(table)
        done = batch.stop
        spent += table["steps"].sum() + _SETTING_UP * len(batch)
        tick(max(done / most, min(spent / budget, done / least)))
    runs = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    fallback = runs["leader"] if question.control is None else question.control
    verdicts = [runs["stopped"] == "winner", runs["stopped"] == "no_winner"]
    named = np.select(verdicts, [runs["winner"], fallback], NO_VERDICT)
    values = action_values(world)[1]
    shipped = runs["true_policy"] if world.features else values[np.where(named == NO_VERDICT, fallback, named)]
    steps = np.where(runs["steps"] < schedule.answered, runs["steps"], schedule.horizon)  # it waits for the last reward
    regret = (runs["regret"] / runs["steps"] - (world.optimal - values.max())) * steps
    return Runs(named, steps, regret + (values.max() - shipped) * (schedule.horizon - steps), shipped)
