"""The result of a study."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from banditsim.errors import InputError, check_choice
from banditsim.interval import defined
from banditsim.outputs import check_outputs, strict_json, write_text
from banditsim.report.document import Document
from banditsim.report.result import Result
from banditsim.studies import wording
from banditsim.studies.outcomes import TIDY_COLUMNS, Contrast, Outcome, contrasts
from banditsim.studies.settings import Setting
from banditsim.studies.sheets import Sheet

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

STUDY_FILES = ("summary.json", "report.html", "runs.parquet", "figures.csv")


class Replications(Result):
    """Many runs of each setting, judged against the true values that only a simulation knows."""

    def __init__(
        self,
        settings: Sequence[Setting],
        sheets: Sequence[Sheet],
        *,
        estimators: Sequence[str] | None = None,
        title: str | None = None,
    ) -> None:
        self._outcomes = list(map(Outcome, settings, sheets))
        self.replications, self.axes = sheets[0].replications, tuple(settings[0].labels)
        watched = any(outcome.design.rules for outcome in self._outcomes)
        self.estimators = tuple(dict.fromkeys(estimators or ("dream", "current", *["sequence"] * watched)))
        self.title = title or wording.title(self._outcomes)

    def _only(self, key: str) -> dict[str, Any]:
        if len(self._outcomes) > 1:
            raise InputError(f"This study has {len(self._outcomes)} settings. Read their {key} from to_frame().")
        return self._outcomes[0].to_dict(self.estimators)[key]

    @property
    def coverage(self) -> dict[str, float | None]:
        """How often each interval held its own true value, and as "optimal", how often dream's held the optimal one."""
        return self._only("coverage")

    @property
    def width(self) -> dict[str, float | None]:
        return self._only("width")

    @property
    def stopped(self) -> dict[str, float]:
        """The share of runs that each monitor stopped."""
        return self._only("stopped")

    def _labels(self, counts: Sequence[int], taken: Sequence[str]) -> dict[str, "pa.Array"]:
        """A column for each axis, with each setting's label repeated."""
        from banditsim.data.tables.arrow import from_numpy, from_values

        rows = from_numpy(np.repeat(np.arange(len(counts)), counts))
        labels = {axis: from_values([o.setting.labels[axis] for o in self._outcomes]) for axis in self.axes}
        return {f"grid:{axis}" if axis in taken else axis: values.take(rows) for axis, values in labels.items()}

    def _runs_table(self) -> "pa.Table":
        import pyarrow as pa

        from banditsim.data.tables.arrow import from_numpy, from_texts

        names = [name for name in self._outcomes[0].final if name != "look"]
        columns = self._labels([self.replications] * len(self._outcomes), names)
        for name in names:
            values = np.concatenate([outcome.final[name] for outcome in self._outcomes])
            if name == "stopped":
                monitors, index = np.unique(values, return_inverse=True)
                columns[name] = from_texts([str(monitor) or None for monitor in monitors]).take(from_numpy(index))
            else:
                columns[name] = from_numpy(values, np.isnan(values))
        return pa.table(columns)

    @functools.cached_property
    def _tidy_table(self) -> "pa.Table":
        import pyarrow as pa

        from banditsim.data.tables.arrow import from_numpy, from_texts

        parts = [sorted(outcome.tidy_rows(), key=lambda row: row[0]) for outcome in self._outcomes]
        columns = self._labels(list(map(len, parts)), TIDY_COLUMNS)
        for at, name in enumerate(TIDY_COLUMNS):
            cells = [row[at] for part in parts for row in part]
            is_text = isinstance(cells[0], str)
            columns[name] = from_texts(cells) if is_text else from_numpy(numbers := np.array(cells), np.isnan(numbers))
        return pa.table(columns)

    @property
    def runs(self) -> "pd.DataFrame":
        """A row for each replication of each setting, as it ended."""
        return self._runs_table().to_pandas()

    def to_frame(self) -> "pd.DataFrame":
        """A row for each setting, look and figure: its `value`, Monte Carlo `error`, and the `runs` behind it."""
        return self._tidy_table.to_pandas()

    def _contrasts(self, axis: str | None = None) -> tuple[str, list[Contrast]]:
        if axis is None:
            varied = [a for a in self.axes if len({outcome.setting.labels[a] for outcome in self._outcomes}) > 1]
            axis = "agent" if "agent" in varied or not varied else varied[0]
        return axis, contrasts(self._outcomes, axis)

    def _comparison_rows(self, axis: str | None = None) -> list[dict[str, Any]]:
        axis, found = self._contrasts(axis)
        return [
            outcome.setting.labels
            | {"against": against.setting.labels[axis], "measure": name}
            | {"difference": defined(figure.value), "error": defined(figure.error)}
            for outcome, against, figures in found
            for name, figure in figures.items()
        ]

    def compare(self, axis: str | None = None) -> "pd.DataFrame":
        """Each value of an axis (by default the agent) minus its first, paired on common random numbers."""
        import pandas as pd

        if not self.axes:
            raise InputError("There is nothing to compare: this study has one setting. Give it a grid.")
        return pd.DataFrame(self._comparison_rows(axis and check_choice("axis", axis, self.axes)))

    def to_dict(self) -> dict[str, Any]:
        cells = [outcome.to_dict(self.estimators) for outcome in self._outcomes]
        if len(cells) == 1:
            body = cells[0]
        else:
            grid = [{"setting": o.setting.labels} | cell for o, cell in zip(self._outcomes, cells, strict=True)]
            body = {"grid": grid, "comparisons": self._comparison_rows()}
        return {"replications": self.replications, **body, "warnings": self.warnings}

    @property
    def warnings(self) -> list[str]:
        return wording.warnings(self._outcomes, self.estimators)

    def settings(self) -> dict[str, object]:
        """What all settings share, and for the rest, each value that some setting has."""
        values: dict[str, dict[str, object]] = {}
        for outcome in self._outcomes:
            for name, value in outcome.setting.describe().items():
                values.setdefault(name, {})[repr(value)] = value
        shared = {
            name: [*seen.values()] if len(seen) > 1 else next(iter(seen.values())) for name, seen in values.items()
        }
        grid = {axis: [*dict.fromkeys(o.setting.labels[axis] for o in self._outcomes)] for axis in self.axes}
        return {
            "replications": self.replications,
            **{f"grid: {axis}": labels for axis, labels in grid.items()},
        } | shared

    def document(self) -> Document:
        from banditsim.studies import charts, tables

        outcomes, (axis, paired) = self._outcomes, self._contrasts()
        return Document(
            self.title,
            wording.verdict(outcomes, self.estimators, paired),
            self.warnings,
            tables.sections(outcomes, self.estimators, axis, paired),
            functools.partial(charts.of_study, outcomes, self.estimators),
            self.settings(),
        )

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the summary, the report, a row for each run, and the tidy table of figures."""
        from banditsim.data.tables.writing import write_table

        summary, report, runs, figures = paths = [Path(folder) / name for name in STUDY_FILES]
        check_outputs(paths, overwrite=overwrite)
        write_table(self._runs_table(), runs)
        write_table(self._tidy_table, figures)
        write_text(report, self.to_html())
        write_text(summary, strict_json(self.to_dict() | {"settings": self.settings()}) + "\n")

    def __repr__(self) -> str:
        return f"Replications({self.title!r}, settings={len(self._outcomes)}, replications={self.replications})"
