"""The result of a study."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from banditsim.errors import InputError, check_choice
from banditsim.interval import defined
from banditsim.outputs import check_outputs, make_folder, strict_json, write_text
from banditsim.report.document import Document
from banditsim.report.result import Result
from banditsim.storage import WriterLock
from banditsim.studies import charts, wording
from banditsim.studies.comparison import Group, default_axis, difference, groups_along
from banditsim.studies.grid import Setting, name_of
from banditsim.studies.metrics import PAIRED, TIDY_COLUMNS, Summary
from banditsim.studies.tables import sections
from banditsim.studies.tasks import ResultTable

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

STUDY_FILES = ("summary.json", "report.html", "runs.parquet", "figures.csv")


class Replications(Result):
    """Many runs of each setting, judged against the true values that only a simulation knows.

    >>> import banditsim as bs
    >>> result = bs.replicate(bs.worlds.Cosine(), steps=500, replications=20, stop_above=2.0)
    >>> result.stopped["success"], len(result.runs)
    (1.0, 20)
    """

    def __init__(
        self,
        settings: Sequence[Setting],
        tables: Sequence[ResultTable],
        estimators: Sequence[str] | None = None,
        title: str | None = None,
        notes: Sequence[str] = (),
        descriptions: Sequence[dict[str, object]] | None = None,
    ) -> None:
        self.replications = tables[0].replications
        self.axes = tuple(settings[0].labels)
        self._varied = [axis for axis in self.axes if len({setting.labels[axis] for setting in settings}) > 1]
        names = [name_of({axis: setting.labels[axis] for axis in self._varied}) for setting in settings]
        self._summaries = list(map(Summary, settings, tables, names))
        self._notes = notes
        self._descriptions = descriptions
        watched = any(summary.config.rules for summary in self._summaries)
        self.estimators = tuple(dict.fromkeys(estimators or ("dream", "current", *["sequence"] * watched)))
        self.title = title or wording.title(self._summaries)

    def _only(self, key: str) -> dict[str, Any]:
        if len(self._summaries) > 1:
            raise InputError(f"This study has {len(self._summaries)} settings. Read their {key} from to_frame().")
        return self._summaries[0].to_dict(self.estimators)[key]

    @property
    def coverage(self) -> dict[str, float | None]:
        """How often each interval held its own true value, and as "optimal", how often dream's held the optimal one."""
        return self._only("coverage")

    @property
    def withheld(self) -> dict[str, float]:
        """The share of runs in which each interval lacked a bound. That does not count against its coverage."""
        return self._only("withheld")

    @property
    def winners(self) -> dict[str, float]:
        """The share of runs that named each action the winner."""
        return self._only("winners")

    @property
    def width(self) -> dict[str, float | None]:
        """The mean width of each interval that had both bounds."""
        return self._only("width")

    @property
    def stopped(self) -> dict[str, float]:
        """The share of runs that each monitor stopped."""
        return self._only("stopped")

    def _labels(self, counts: Sequence[int], taken: Sequence[str]) -> dict[str, "pa.Array"]:
        """A column for each axis, with each setting's label repeated."""
        from banditsim.data.tables.arrow import from_values

        rows = np.repeat(np.arange(len(counts)), counts)
        labels = {axis: from_values([s.setting.labels[axis] for s in self._summaries]) for axis in self.axes}
        return {f"grid:{axis}" if axis in taken else axis: values.take(rows) for axis, values in labels.items()}

    def _runs_table(self) -> "pa.Table":
        import pyarrow as pa

        names = [name for name in self._summaries[0].final if name != "look"]
        columns = self._labels([self.replications] * len(self._summaries), names)
        for name in names:
            values = np.concatenate([summary.final[name] for summary in self._summaries])
            if name == "stopped":
                monitors, index = np.unique(values, return_inverse=True)
                columns[name] = pa.array([str(monitor) or None for monitor in monitors], pa.string()).take(index)
            elif name == "winner":
                labels = [[*map(str, summary.setting.world.actions), None] for summary in self._summaries]
                rows = zip(labels, values.reshape(len(labels), -1).tolist(), strict=True)
                columns[name] = pa.array([actions[at] for actions, named in rows for at in named], pa.string())
            else:
                columns[name] = pa.array(values, mask=np.isnan(values))
        return pa.table(columns)

    @functools.cached_property
    def _tidy_table(self) -> "pa.Table":
        import pyarrow as pa

        parts = [sorted(summary.tidy_rows(), key=lambda row: row[0]) for summary in self._summaries]
        columns = self._labels(list(map(len, parts)), TIDY_COLUMNS)
        for at, name in enumerate(TIDY_COLUMNS):
            cells = [row[at] for part in parts for row in part]
            columns[name] = pa.array(cells if isinstance(cells[0], str) else np.array(cells), from_pandas=True)
        return pa.table(columns)

    @property
    def runs(self) -> "pd.DataFrame":
        """A row for each replication of each setting, as it ended."""
        return self._runs_table().to_pandas()

    def to_frame(self) -> "pd.DataFrame":
        """A row for each setting, look and figure: its `value`, Monte Carlo `error`, and the `runs` behind it."""
        return self._tidy_table.to_pandas()

    def _groups(self, axis: str | None = None) -> list[Group]:
        return groups_along(self._summaries, axis or default_axis(self._varied), self._varied)

    def _comparison_rows(self, axis: str | None = None) -> list[dict[str, Any]]:
        groups = {member: group for group in self._groups(axis) for member in group.members[1:]}
        return [
            summary.setting.labels
            | {"against": group.members[0].setting.labels[group.axis], "measure": name}
            | {"difference": defined(figure.value), "error": defined(figure.error)}
            for summary in self._summaries
            if (group := groups.get(summary))
            for name, figure in ((name, difference(summary, group.members[0], name)) for name in PAIRED)
        ]

    def compare(self, axis: str | None = None) -> "pd.DataFrame":
        """Each value of an axis (by default the agent) minus its first, paired on common random numbers."""
        import pandas as pd

        if not self.axes:
            raise InputError("There is nothing to compare: this study has one setting. Give it a grid.")
        return pd.DataFrame(self._comparison_rows(axis and check_choice("axis", axis, self.axes)))

    def to_dict(self) -> dict[str, Any]:
        cells = [summary.to_dict(self.estimators) for summary in self._summaries]
        if len(cells) == 1:
            body = cells[0]
        else:
            grid = [{"setting": s.setting.labels} | cell for s, cell in zip(self._summaries, cells, strict=True)]
            body = {"grid": grid, "comparisons": self._comparison_rows()}
        return {"replications": self.replications, **body, "warnings": self.warnings}

    @property
    def warnings(self) -> list[str]:
        return [*self._notes, *wording.warnings(self._summaries, self.estimators)]

    def settings(self) -> dict[str, object]:
        """What all settings share, and for the rest, each value that some setting has."""
        values: dict[str, dict[str, object]] = {}
        for description in self._descriptions or [summary.setting.describe() for summary in self._summaries]:
            for name, value in description.items():
                values.setdefault(name, {})[repr(value)] = value
        shared = {
            name: [*seen.values()] if len(seen) > 1 else next(iter(seen.values())) for name, seen in values.items()
        }
        grid = {axis: [*dict.fromkeys(s.setting.labels[axis] for s in self._summaries)] for axis in self.axes}
        return {
            "replications": self.replications,
            **{f"grid: {axis}": labels for axis, labels in grid.items()},
        } | shared

    def document(self) -> Document:
        summaries = self._summaries
        alike = [group.like_with_like() for group in self._groups()]
        groups = [group for group in alike if len(group.members) > 1]
        return Document(
            self.title,
            wording.verdict(summaries, groups, self.estimators),
            self.warnings,
            sections(summaries, groups, self.estimators),
            functools.partial(charts.of_study, summaries, groups, self.estimators),
            self.settings(),
        )

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the summary, the report, a row for each run, and the tidy table of figures."""
        check_outputs([Path(folder) / name for name in STUDY_FILES], overwrite=overwrite)
        make_folder(Path(folder))
        with WriterLock(folder):
            self.write_files(folder)

    def write_files(self, folder: str | Path) -> None:
        """`save`, for a caller that holds the folder's lock."""
        from banditsim.data.tables.writing import write_table

        summary, report, runs, figures = (Path(folder) / name for name in STUDY_FILES)
        write_table(self._runs_table(), runs)
        write_table(self._tidy_table, figures)
        write_text(report, self.to_html())
        write_text(summary, strict_json(self.to_dict() | {"settings": self.settings()}) + "\n")

    def __repr__(self) -> str:
        return f"Replications({self.title!r}, settings={len(self._summaries)}, replications={self.replications})"
