"""A study: settings, each run many times on common random numbers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from banditsim import limits
from banditsim.errors import InputError, check_choice, check_count
from banditsim.online.simulation.setup import SimulationOptions
from banditsim.outputs import check_outputs
from banditsim.studies.backlog import Backlog
from banditsim.studies.bench import Bench
from banditsim.studies.checkpoints import Checkpoint, identity
from banditsim.studies.local import run_here
from banditsim.studies.measures import ESTIMATORS
from banditsim.studies.results import Replications
from banditsim.studies.settings import Setting, expand
from banditsim.studies.sheets import Looks, Sheet
from banditsim.worlds.base import World


class StudyInterrupted(KeyboardInterrupt):
    """Ctrl-C stopped a study. What was done is in its checkpoint, if it has one."""

    def __init__(self, sheets: Sequence[Sheet]) -> None:
        done, total = sum(int(sheet.done.sum()) for sheet in sheets), sum(sheet.replications for sheet in sheets)
        super().__init__(f"Interrupted after {done:,} of {total:,} runs.")


def _cluster(scheduler: Any) -> Any:
    if scheduler is None:
        return nullcontext()
    from banditsim.studies.cluster import connection

    return connection(scheduler)


@dataclass(frozen=True)
class Study:
    """What `replicate` or a scenario file asks for. Nothing happens until `run`."""

    settings: Sequence[Setting]
    replications: int
    looks: Looks = None
    estimators: Sequence[str] | None = None
    title: str | None = None

    def __post_init__(self) -> None:
        check_count("replications", self.replications)
        if self.estimators is not None and (isinstance(self.estimators, str) or not self.estimators):
            raise InputError(f"estimators must be a list of some of {', '.join(ESTIMATORS)}.")
        for name in self.estimators or ():
            check_choice("Each of estimators", name, ESTIMATORS)
        limits.check_limit(
            "Rows in the study (settings times replications times looks)",
            sum(sheet.size for sheet in self._sheets()),
            limits.STUDY_ROWS,
            "Take fewer of one of them, or split the study by seed.",
        )

    def _sheets(self) -> list[Sheet]:
        return [Sheet(int(self.replications), setting.steps, self.looks) for setting in self.settings]

    def run(
        self,
        *,
        jobs: int | None = None,
        scheduler: Any = None,
        checkpoint: str | Path | None = None,
        resume: bool = False,
        overwrite: bool = False,
        progress: Callable[[float], None] | None = None,
    ) -> Replications:
        """The options are those of `replicate`."""
        jobs = None if jobs is None or jobs == -1 else check_count("jobs", jobs)
        if resume and checkpoint is None:
            raise InputError("resume needs the checkpoint to resume from.")
        check_outputs([checkpoint], overwrite=resume or overwrite)
        bench, sheets = Bench(self.settings), self._sheets()
        with _cluster(scheduler) as client:
            store = _prepare(bench, sheets, checkpoint, resume=resume)
            _carry_out(bench, Backlog(sheets), store, client, jobs, progress)
        return Replications(self.settings, sheets, estimators=self.estimators, title=self.title)


def _prepare(bench: Bench, sheets: Sequence[Sheet], path: str | Path | None, *, resume: bool) -> Checkpoint | None:
    behaviours = [bench.rehearse(setting) for setting in bench.settings]
    for sheet in sheets:
        sheet.open()
    if path is None:
        return None
    store = Checkpoint(path, list(map(identity, bench.settings, sheets, behaviours)), sheets)
    if resume and store.path.exists():
        store.load()
    return store


def _carry_out(
    bench: Bench,
    backlog: Backlog,
    store: Checkpoint | None,
    client: Any,
    jobs: int | None,
    progress: Callable[[float], None] | None,
) -> None:
    def between() -> None:
        if store is not None:
            store.save_if_due(backlog)
        if progress is not None:
            progress(backlog.share_done)

    before = backlog.share_done
    try:
        if client is None:
            run_here(bench, backlog, jobs, between)
        else:
            from banditsim.studies.cluster import run_on

            run_on(client, bench, backlog, between)
    except KeyboardInterrupt:
        raise StudyInterrupted(backlog.sheets) from None
    finally:
        if store is not None and backlog.share_done > before:
            store.save(backlog)


def replicate(
    world: World | None = None,
    agent: Any = None,
    *,
    replications: int = 1_000,
    steps: int | None = None,
    grid: Mapping[str, Any] | None = None,
    cases: Mapping[str, Mapping[str, Any]] | None = None,
    looks: Looks = None,
    estimators: Sequence[str] | None = None,
    title: str | None = None,
    jobs: int | None = None,
    scheduler: Any = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[float], None] | None = None,
    **options: Unpack[SimulationOptions],
) -> Replications:
    """Run `simulate` many times, and measure how its intervals and monitors do against the true values.

    grid: for any of world, agent, clipping, steps and the options of `simulate`, a list of values, or a dict that names
        them. Every combination is run, and replication i meets the same contexts and noise in all of them.
    cases: named dicts of such options, for changes that go together. They form one more axis, "case".
    looks: the steps at which to read the intervals, or how many evenly spaced ones. By default the first 1,000 runs are
        read at half of their steps, a quarter, and so on.
    estimators: those to report, of dream, current, sequence, mean_reward, ipw and direct. `to_frame` has them all.
    jobs: processes to use; by default one for each core. No result depends on it.
    scheduler: the address of a Dask scheduler, or a client, to run on instead.
    checkpoint: a file that keeps finished runs, saved every few seconds and on Ctrl-C. With `resume` the study goes on
        from it, also to more replications; with `overwrite` it starts afresh.
    """
    settings = expand({"world": world, "agent": agent, "steps": steps, **options}, grid, cases)
    return Study(settings, replications, looks, estimators, title).run(
        jobs=jobs, scheduler=scheduler, checkpoint=checkpoint, resume=resume, overwrite=overwrite, progress=progress
    )
