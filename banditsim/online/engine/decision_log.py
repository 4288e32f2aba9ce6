"""Where decisions go once they are scored: kept in memory, written to a folder, or dropped."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Context, Feature
from banditsim.errors import InputError
from banditsim.online.estimators.dream import DECISION, DISCARDED

if TYPE_CHECKING:
    from banditsim.data.log import Log


@dataclass(frozen=True)
class Page:
    """Consecutive ledger rows, from step `first` (counted from 0)."""

    first: int
    decisions: NDArray[Any]
    contexts: NDArray[np.float64]
    probabilities: NDArray[np.float64]

    @classmethod
    def blank(cls, first: int, rows: int, features: int, actions: int) -> "Page":
        return cls(first, np.empty(rows, DECISION), np.empty((rows, features)), np.empty((rows, actions)))

    def __len__(self) -> int:
        return len(self.decisions)

    def between(self, start: int, stop: int) -> "Page":
        rows = slice(min(max(start - self.first, 0), len(self)), max(stop - self.first, 0))
        return Page(self.first + rows.start, self.decisions[rows], self.contexts[rows], self.probabilities[rows])

    def paste(self, page: "Page") -> None:
        """Copy in the rows of a page, which lacks any feature that appeared after it."""
        rows = slice(page.first - self.first, page.first - self.first + len(page))
        self.decisions[rows], self.probabilities[rows] = page.decisions, page.probabilities
        self.contexts[rows, : page.contexts.shape[1]] = page.contexts
        self.contexts[rows, page.contexts.shape[1] :] = np.nan

    def to_log(self, actions: Sequence[Any], features: Sequence[Feature]) -> "Log":
        from banditsim.data.log import Log

        decisions = self.decisions
        kept = decisions["status"] != DISCARDED
        rows = slice(None) if kept.all() else np.flatnonzero(kept)
        action, probabilities = decisions["action"][rows].astype(np.int32), self.probabilities[rows].copy()
        return Log.from_indices(
            actions=actions,
            action_index=action,
            reward=decisions["reward"][rows].copy(),
            propensity=probabilities[np.arange(len(action)), action],
            context=Context(tuple(features), self.contexts[rows].copy()),
            probabilities=None if np.isnan(probabilities).any() else probabilities,
            greedy_index=decisions["greedy"][rows].astype(np.int32),
            step=np.arange(self.first + 1, self.first + 1 + len(self))[rows],
            adaptive=True,
        )


def join(pages: Sequence[Page]) -> Page:
    pages = [page for page in pages if len(page)] or pages[-1:]
    if len(pages) == 1:
        return pages[0]
    last = pages[-1]
    whole = Page.blank(pages[0].first, sum(map(len, pages)), last.contexts.shape[1], last.probabilities.shape[1])
    for page in pages:
        whole.paste(page)
    return whole


def _part_name(first: int) -> str:
    return f"steps-{first + 1:012}.parquet"


class Archive:
    """`where` is True for memory, False for nowhere, or a folder of Parquet parts that `read_log` opens."""

    def __init__(self, where: bool | str | Path) -> None:
        self.in_memory = where is True
        self.folder = None if isinstance(where, bool) else Path(where).absolute()
        self.pages: list[Page] = []
        self.resumed: tuple[int, int] | None = None  # the first step and length of a checkpoint's open page

    def claim(self) -> None:
        """Make sure that a new experiment can write here and will mix with nothing."""
        from banditsim.outputs import check_outputs

        if self.folder is not None:
            if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
                raise InputError(f"The log goes to a new or empty folder, and {self.folder} is neither.")
            check_outputs([self.folder / "part"], overwrite=False)

    def _set_aside_later_parts(self, folder: Path) -> None:
        """Parts written after the checkpoint that this run resumed from move to a subfolder, which readers skip."""
        from pyarrow.parquet import read_metadata

        (first, rows), self.resumed = self.resumed or (0, 0), None
        later = [path for path in sorted(folder.glob("steps-*.parquet")) if path.name >= _part_name(first)]
        if later and (later[-1].name != _part_name(first) or read_metadata(later[-1]).num_rows > rows):
            aside = folder / f"_superseded-{len(list(folder.glob('_superseded-*'))) + 1}"
            aside.mkdir()
            for path in later:
                path.rename(aside / path.name)

    def read(self, latest: "Log", steps: int) -> "Log":
        """The folder's log as it stood after so many steps, `latest` being the open page."""
        from banditsim.data.logs.reading import read_log

        log = read_log(self.folder)
        if self.resumed is None or log.step is None:
            return log
        waiting = () if latest.pending_rows is None else latest.pending_rows.step
        log = log.take(np.flatnonzero((log.step <= steps) & ~np.isin(log.step, waiting)))  # type: ignore[arg-type]
        log.pending_rows = latest.pending_rows
        return log

    def add(self, page: Page, actions: Sequence[Any], features: Sequence[Feature]) -> None:
        if self.in_memory and len(page):
            self.pages.append(page)
        else:
            self.write(page, actions, features)

    def write(self, page: Page, actions: Sequence[Any], features: Sequence[Feature]) -> None:
        """A part is named after its first step, so a longer version replaces it."""
        if self.folder is not None and len(page):
            if self.resumed is not None:
                self._set_aside_later_parts(self.folder)
            page.to_log(actions, features).save(self.folder / _part_name(page.first), overwrite=True)
