"""The gate, and the checks of a log's context, applied to a `Log`."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.log import Log
from banditsim.data.logs.base import DISCARDED, PENDING
from banditsim.errors import InputError
from banditsim.stats import design
from banditsim.stats.gate import Draws, Gate, Shift, add_answers, add_draws, add_steps
from banditsim.stats.late import NO_LATE, add_late, late_from_texts
from banditsim.stats.looks import looks_between
from banditsim.stats.plays import FailedCheck, Plays, implied_table
from banditsim.stats.running import Running, State, padded

if TYPE_CHECKING:
    from banditsim.data.tables.table import Table

_BLOCK_CELLS = 2**18


def probability_table(log: Log) -> Any:
    """Every action's probability, for each row or once for all, where the log gives or implies it."""
    if log.probabilities is not None or log.propensity_estimated or log.available is not None or len(log.actions) < 2:
        return log.probabilities
    return implied_table(log.action_index, log.propensity, len(log.actions))


def _plays(log: Log) -> Plays:
    return Plays(len(log.actions), log.action_index, log.propensity, probability_table(log), log.available, log.weight)


def is_sticky(log: Log) -> bool:
    """Whether actions were drawn for whole units, and not afresh for each row."""
    if log.design is not None:
        return bool(log.design.get("sticky"))
    if log.unit_index is None or log.propensity is None or not len(log):
        return False
    return design.is_drawn_by_unit(_plays(log.by_position()), log.unit_index, log.adaptive)


def _first_rows(units: NDArray[Any]) -> NDArray[np.intp]:
    return np.sort(np.unique(units, return_index=True)[1])


def _draws_alone(log: Log, sticky: bool) -> tuple[Plays, Any]:
    """The plays that were drawn independently, and their rows."""
    rows = _first_rows(log.unit_index) if sticky and log.unit_index is not None else slice(None)
    return _plays(log).take(rows), rows


def id_failures(log: Log, table: "Table", columns: Sequence[str]) -> list[FailedCheck]:
    """Whether rows that share an id in one of these columns of the log's table share their action too."""
    if log.propensity is None or len(log.actions) < 2 or not len(log):
        return []
    rows = design.sampled_rows(len(log), log.adaptive)
    sample = table.take(rows)
    ids = {}
    for name in columns:
        with suppress(InputError):  # nobody asked for this column, so it may hold anything
            ids[name] = sample.column(name).ids()[0]
    return design.id_failures(_plays(log.by_position()).take(rows), ids, log.propensity_estimated)


def context_failures(log: Log, sticky: bool) -> list[FailedCheck]:
    """Whether a column of the context predicts the action, or any column shows that rows are not independent."""
    if log.id_failures and log.unit_index is None:
        return list(log.id_failures)
    if (
        log.context is None
        or not log.context.features
        or log.propensity is None
        or not len(log)
        or len(log.actions) < 2
    ):
        return []
    if log.design is not None:  # banditsim drew the actions from the logged propensities, whatever the context
        return []
    plays, rows = _draws_alone(log.by_position(), sticky)
    return design.context_failures(
        plays,
        log.context.values[rows],
        log.context.names,
        [feature.categories is not None for feature in log.context.features],
        adaptive=log.adaptive,
        estimated=log.propensity_estimated,
        has_units=log.unit_index is not None,
    )


def step_gaps(log: Log, last_step: int | None) -> NDArray[np.int64] | None:
    """The steps that are absent before each row, or -1 where a row repeats one. A log may start at any step.

    Only an adaptive log's steps say anything: any other that is saved gets its rows numbered afresh.
    """
    if log.step is None or not log.adaptive or not len(log):
        return None
    return np.diff(log.step, prepend=log.step[0] - 1 if last_step is None else last_step) - 1


def _action_by_row(table: Any, rows: slice) -> Any:
    """These rows of a table, transposed as `Draws` takes them. One that holds for all rows becomes a single column."""
    if table is None:
        return None
    return table[:, None] if table.ndim == 1 else np.ascontiguousarray(table[rows].T)


class LogGate:
    """Give it a log, whole or in consecutive pieces. Memory does not grow with the rows.

    A verdict on the log needs `failed_checks` to be empty, and must survive `shift`.

    >>> log = Log(action=["a"] * 4700 + ["b"] * 5300, reward=np.zeros(10_000), propensity=0.5)
    >>> [check.name for check in LogGate(log).failed_checks]
    ['counts']
    """

    def __init__(self, log: Log | Iterable[Log] = (), level: float = 0.95) -> None:
        self._level = level
        self._options: dict[str, bool] = {}
        self._labels: tuple[Any, ...] = ()
        self._counted: Sequence[Any] = ()  # the names of what the plays are counted by
        self._totals: State = {}
        self._rows = 0
        self._last_step: int | None = None
        self._seen_units = np.zeros(0, bool)
        self._context_failures: list[FailedCheck] | None = None
        self._waits_for_a_reward = False
        self._range = (0.0, 0.0)
        self._sum = 0.0
        for piece in [log] if isinstance(log, Log) else log:
            self.add(piece)

    def add(self, log: Log) -> None:
        if not self._options:
            self._options = {
                "own_draws": log.design is not None,
                "estimated": log.propensity_estimated,
                "ordered": log.adaptive or log.time is not None,
                "by_chance": log.missing_outcome is not None,
                "counts_units": is_sticky(log),
            }
        if self._context_failures is None and (log.context is not None or log.id_failures):
            self._context_failures = context_failures(log, self._options["counts_units"])
        self._labels = log.actions
        self._range = (
            min(self._range[0], log.reward.min(initial=0.0)),
            max(self._range[1], log.reward.max(initial=0.0)),
        )
        rows = log.decisions() if log.step is not None else log
        late = NO_LATE
        if rows.late is not None and rows.step is not None:
            late = late_from_texts(rows.late, rows.step, rows.actions, self._rows)
        rows = self._settled_in_order(rows)
        if len(rows) and log.propensity is not None:
            self._add_rows(rows, late)

    def _settled_in_order(self, rows: Log) -> Log:
        """Rows of one time are shuffled, since a sound file may be sorted by action within each day."""
        if self._waits_for_a_reward:
            return rows.take(slice(0))
        if rows.status is not None and (is_pending := rows.status == PENDING).any():
            self._waits_for_a_reward = True
            rows = rows.take(slice(int(is_pending.argmax())))
        if rows.time is not None and not rows.adaptive and not (np.diff(rows.time) > 0).all():
            order = np.random.default_rng(0).permutation(len(rows))
            rows = rows.take(order[np.argsort(rows.time[order], kind="stable")])
        return rows

    def _first_draws(self, log: Log) -> Any:
        """Each row's weight, which is 0 where it keeps its unit's earlier draw."""
        if not self._options["counts_units"] or log.unit_index is None:
            return log.weight
        first = _first_rows(log.unit_index)
        self._seen_units = padded(self._seen_units, (int(log.unit_index.max()) + 1,))
        weights = np.zeros(len(log))
        weights[first] = ~self._seen_units[log.unit_index[first]]
        self._seen_units[log.unit_index] = True
        return weights if log.weight is None else weights * log.weight

    def _add_rows(self, log: Log, late: NDArray[Any]) -> None:
        self._sum += float(np.nansum(log.reward))
        self._counted = log.actions
        if log.actions_are_items and log.action_features is None:
            log = log.by_position()
            self._counted = [f"number {slot + 1} among a request's candidates" for slot in log.actions]
        actions = len(log.actions)
        table = probability_table(log)
        weights = self._first_draws(log)
        gaps = step_gaps(log, self._last_step)
        self._last_step = None if log.step is None else int(log.step[-1])
        first = self._rows
        stop = self._rows + len(log)
        size = max(_BLOCK_CELLS // actions, 1)
        ends = looks_between(first, stop) if self._options["ordered"] else np.arange(first + size, stop, size)
        ends = np.union1d(ends, [stop])
        while len(ends):
            some = ends[: max(int(ends.searchsorted(self._rows + size, "right")), 1)]
            rows = slice(self._rows - first, int(some[-1]) - first)
            running = Running(self._totals, self._rows, some)
            draws = Draws(
                table=_action_by_row(table, rows),
                propensity=log.propensity[rows],
                available=_action_by_row(log.available, rows),
                weights=None if weights is None else weights[rows],
            )
            action = log.action_index[rows]
            with np.errstate(all="ignore"):
                add_draws(running, action, actions, draws, estimated=self._options["estimated"])
                discarded = np.zeros(0, bool) if log.status is None else log.status[rows] == DISCARDED
                waited = np.zeros(len(action)) if log.waited is None else log.waited[rows]
                add_answers(running, action, actions, draws, discarded, waited)
                if gaps is not None:
                    add_steps(running, gaps[rows])
                add_late(running, late if some[-1] == stop else NO_LATE, len(self._labels))
            self._totals = running.carried()
            self._rows = int(some[-1])
            ends = ends[len(some) :]

    @property
    def gate(self) -> Gate:
        return Gate(Running(self._totals, self._rows, np.array([self._rows])), self._level, **self._options)

    @property
    def failed_checks(self) -> list[FailedCheck]:
        """Why the log can support no verdict. One fault often trips several checks, so only the surest is given."""
        with np.errstate(all="ignore"):
            found = [*self.gate.failed_checks(self._counted), *(self._context_failures or ())]
        # A bin of the context can hold nearly all rows, and then only repeats what the counts say.
        return sorted(found, key=lambda check: check.p_value * (1e-3 if check.name == "counts" else 1))[:1]

    def shift(self, one: NDArray[np.bool_], other: NDArray[np.bool_]) -> Shift:
        """How far late or missing rewards could lower, and raise, the value of one policy less that of another.

        Each policy is given as a mask of the log's actions that it ever takes. The amounts are in rewards for one row.
        They are infinite while it is too soon to know of late rewards.
        """
        gate = self.gate
        if gate.waits[-1]:
            return Shift(np.inf, np.inf)
        if not gate.may_shift:
            return Shift()
        mean = self._sum / max(self._rows - float(np.sum(gate.discarded)), 1.0)
        with np.errstate(all="ignore"):
            exposures = gate.of_policy(np.asarray(one, bool)), gate.of_policy(np.asarray(other, bool))
            shift = gate.difference_shift(*exposures, mean - self._range[0], self._range[1] - mean, len(one))
        return Shift(float(shift.down[-1]), float(shift.up[-1]))

    @property
    def cautions(self) -> list[str]:
        """Sentences on the rewards that are late or missing."""
        return self.gate.cautions()


def failed_checks(log: Log | Iterable[Log]) -> list[FailedCheck]:
    """Why a log, given whole or in pieces, can support no verdict. A sound log gives an empty list."""
    return LogGate(log).failed_checks


def failed_group_check(log: Log, column: str, groups: Iterable[NDArray[np.intp]]) -> FailedCheck | None:
    """Why actions cannot be compared within these groups of rows, which together are the whole log."""
    codes = np.zeros(len(log), np.int32)
    for code, rows in enumerate(groups):
        codes[rows] = code
    plays, drawn = _draws_alone(log.by_position(), is_sticky(log))
    return design.group_failure(plays, column, codes[drawn], log.propensity_estimated)
