"""A simulation's checkpoint: the engine's, with the clock and the rewards that are on their way."""

from pathlib import Path
from typing import Any

import numpy as np

from banditsim.errors import InputError
from banditsim.online.engine.checkpoints import opened, restore, write
from banditsim.online.engine.engine import Trial
from banditsim.online.simulation.event_loop import Stage
from banditsim.outputs import atomic


def save_simulation(path: str | Path, trial: Trial, stage: Stage, identity: dict[str, Any]) -> None:
    arrays = {
        "clock": np.asarray(stage.clock),
        "heap": stage.heap[: stage.waiting],
        "totals": stage.totals,
        "snapshots": stage.snapshots[: stage.taken],
        "snapshot_totals": stage.snapshot_totals[: stage.taken],
    }
    with atomic(path) as scratch, scratch.open("wb") as file:
        write(file, "simulation", trial, {"settings": identity}, arrays)


def resume_simulation(path: str | Path, trial: Trial, stage: Stage, identity: dict[str, Any], steps: int) -> None:
    with opened(path, path, "simulation") as (header, arrays):
        for name, stored in header["settings"].items():
            if identity.get(name) != stored:
                change = "differs" if name == "data" else f"was {stored}, not {identity.get(name)}"
                raise InputError(f"It belongs to another run: its {name} {change}.")
        if arrays["decided"] > steps:
            raise InputError(f"It has {int(arrays['decided']):,} steps already, more than the {steps:,} asked for.")
        restore(trial, header, arrays)
        heap, stage.taken = arrays["heap"], len(arrays["snapshots"])
        if heap.shape[1] != 3 or not ((heap[:, 1] >= trial.engine.settled) & (heap[:, 1] < trial.engine.decided)).all():
            raise ValueError("its waiting rewards do not fit its decisions")
        if stage.taken != np.searchsorted(stage.snapshot_steps, trial.engine.decided):
            raise ValueError("its snapshots do not fit its decisions")
        stage.clock, stage.waiting, stage.heap = float(arrays["clock"]), len(heap), np.vstack([heap, stage.heap])
        stage.totals[:], stage.snapshots[: stage.taken] = arrays["totals"], arrays["snapshots"]
        stage.snapshot_totals[: stage.taken] = arrays["snapshot_totals"]
