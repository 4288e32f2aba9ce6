"""A study: settings, each run many times on common random numbers."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from banditsim import limits
from banditsim.errors import InputError, check_choice, check_count
from banditsim.online.estimators.averages import Estimator
from banditsim.outputs import check_outputs, make_folder
from banditsim.storage import WriterLock
from banditsim.studies.checkpoints import Checkpoint
from banditsim.studies.grid import Setting, settings_of
from banditsim.studies.metrics import ESTIMATORS
from banditsim.studies.parallel import dask_client, run_locally, run_on_dask
from banditsim.studies.results import Replications
from banditsim.studies.tasks import Finished, Looks, ResultTable, Schedule, Worker
from banditsim.worlds.base import World


class StudyInterrupted(KeyboardInterrupt):
    """Ctrl-C stopped a study. What was done is in its checkpoint, if it has one."""

    def __init__(self, tables: Sequence[ResultTable]) -> None:
        done = sum(int(table.done.sum()) for table in tables)
        total = sum(table.replications for table in tables)
        super().__init__(f"Interrupted after {done:,} of {total:,} runs.")


@dataclass(frozen=True, repr=False)
class Study:
    """What `replicate` or a scenario file asks for. Nothing happens until `run`."""

    settings: Sequence[Setting]
    replications: int
    looks: Looks = None
    estimators: Sequence[str] | None = None
    title: str | None = None
    notes: Sequence[str] = ()  # warnings for the result

    def __post_init__(self) -> None:
        check_count("replications", self.replications)
        if self.estimators is not None and (isinstance(self.estimators, str) or not self.estimators):
            raise InputError(f"estimators must be a list of some of {', '.join(ESTIMATORS)}.")
        own = [estimator.name for estimator in self.settings[0].options.get("estimators", ())]
        for name in self.estimators or ():
            check_choice("Each of estimators", name, [*ESTIMATORS, *own])
        limits.check_limit(
            "Rows in the study (settings times replications times looks)",
            sum(table.size for table in self._tables()),
            limits.STUDY_ROWS,
            "Take fewer of one of them, or split the study by seed.",
        )

    def _tables(self) -> list[ResultTable]:
        return [ResultTable(int(self.replications), setting.steps, self.looks) for setting in self.settings]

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
        worker = Worker(self.settings)
        tables = self._tables()
        store = None
        with ExitStack() as stack:
            if checkpoint is not None:
                make_folder(Path(checkpoint).parent)
                stack.enter_context(WriterLock(checkpoint))
            client = stack.enter_context(dask_client(scheduler))
            behaviours = [worker.dry_run(index) for index in range(len(tables))]
            for table in tables:
                table.allocate()
            if checkpoint is not None:
                store = Checkpoint(checkpoint, self.settings, tables, behaviours)
                if resume and store.path.exists():
                    store.load()
            schedule = Schedule(tables)
            results = run_locally(schedule, worker, jobs) if client is None else run_on_dask(schedule, worker, client)
            _complete(schedule, results, store, progress)
        notes, descriptions = ((), None) if store is None else (store.notes, store.descriptions)
        return Replications(self.settings, tables, self.estimators, self.title, [*self.notes, *notes], descriptions)

    def __repr__(self) -> str:
        title = f"{self.title!r}, " if self.title else ""
        return f"{type(self).__name__}({title}settings={len(self.settings)}, replications={self.replications})"


def _complete(
    schedule: Schedule,
    results: Generator[Finished, None, None],
    store: Checkpoint | None,
    progress: Callable[[float], None] | None,
) -> None:
    before = schedule.share_done
    try:
        with closing(results):
            for finished in results:
                schedule.record(finished)
                if store is not None:
                    store.save_if_due()
                if progress is not None:
                    progress(schedule.share_done)
    except KeyboardInterrupt:
        raise StudyInterrupted(schedule.tables) from None
    finally:
        if store is not None and schedule.share_done > before:
            store.save()


def replicate(
    world: World | None = None,
    agent: Any = None,
    *,
    replications: int = 1_000,
    steps: int | None = None,
    grid: Mapping[str, Any] | None = None,
    cases: Mapping[str, Mapping[str, Any]] | None = None,
    looks: Looks = None,
    estimators: Sequence[str | Estimator] | None = None,
    title: str | None = None,
    jobs: int | None = None,
    scheduler: Any = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> Replications:
    """Run `simulate` many times, and measure how its intervals and monitors do against the true values.

    grid: for any of world, agent, clipping, steps and the options of `simulate`, a list of values, or a dict that names
        them. Every combination is run, and replication i meets the same contexts and noise in all of them.
    cases: named dicts of such options, for changes that go together. They form one more axis, "case".
    looks: the steps at which to read the intervals, or how many evenly spaced ones. By default the first 1,000 runs are
        read at half of their steps, a quarter, and so on.
    estimators: those to report, of dream, current, sequence, mean_reward, ipw and direct; `to_frame` has them all. An
        `Estimator` of your own is run too, and judged like dream.
    jobs: processes to use; by default one for each core. No result depends on it.
    scheduler: the address of a Dask scheduler, or a client, to run on instead.
    checkpoint: a file that keeps finished runs, saved every few seconds and on Ctrl-C. With `resume` the study goes on
        from it, also to more replications; with `overwrite` it starts afresh.
    options: those of `simulate`, such as delay, monitors, processes, warm_start and sticky.

    >>> from banditsim import worlds
    >>> result = replicate(worlds.Cosine(), steps=300, replications=50, grid={"agent": ["ucb", "eg"]})
    >>> result.compare().query("measure == 'regret'")[["agent", "against"]].values.tolist()
    [['eg', 'ucb']]

    The figures and their Monte Carlo errors follow Morris, White and Crowther (2019), "Using simulation studies to
    evaluate statistical methods".
    """
    names: Any = estimators
    if isinstance(estimators, list | tuple) and (own := [each for each in estimators if isinstance(each, Estimator)]):
        options["estimators"], names = own, [getattr(each, "name", each) for each in estimators]
    settings = settings_of({"world": world, "agent": agent, "steps": steps, **options}, grid, cases)
    return Study(settings, replications, looks, names, title).run(
        jobs=jobs, scheduler=scheduler, checkpoint=checkpoint, resume=resume, overwrite=overwrite, progress=progress
    )
