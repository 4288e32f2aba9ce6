"""What `evaluate` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from banditsim.errors import listing
from banditsim.offline.results import wording
from banditsim.offline.results.charts import charts, robust_chart
from banditsim.offline.results.diagnostics import cautions
from banditsim.offline.results.findings import Findings, RobustValue
from banditsim.report.document import Document
from banditsim.report.result import Result
from banditsim.stats.plays import FailedCheck

if TYPE_CHECKING:
    import pandas as pd


class Evaluation(Findings, Result):
    """One policy's value at each radius. `value`, `se`, `lower` and `upper` are those of the first radius."""

    @property
    def warnings(self) -> list[str]:
        return cautions(self)

    def document(self) -> Document:
        return Document(
            title=f"Evaluation of {self.name}",
            verdict=list(wording.verdict(self)),
            warnings=self.warnings,
            sections=wording.sections(self),
            charts=lambda: list(charts(self)),
            settings={"policy": self.name, **self.settings},
        )

    def to_dict(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            "policy": self.name,
            "rows": self.rows,
            "effective_rows": self.effective_rows,
            "values": [each.to_dict() for each in self.values],
            "estimators": {name: each and each.to_dict() for name, each in self.estimators.items()},
        }
        if self.differences is not None:
            found["difference"] = [each.to_dict() for each in self.differences]
        if self.population is not None:
            found["population"] = asdict(self.population)
        return found | {
            "better": self.better,
            "failed_checks": [check.to_dict() for check in self.failed_checks],
            "groups": None if self.groups is None else [each.to_dict() for each in self.groups],
            "failed_group_check": self.failed_group_check and self.failed_group_check.to_dict(),
            "guardrails": [each.to_dict() for each in self.guardrails],
            "where_available": self.where_available and self.where_available.to_dict(),
            "break_even": {kind: asdict(radii) for kind, radii in self.break_even.items()},
            "favoured": None if self.favoured is None else [asdict(group) for group in self.favoured],
            "diagnostics": {
                "matched_rows": self.overlap.sample.totals.count,
                "mean_weight": self.overlap.mean_weight,
                "largest_weights": self.overlap.largest_weights(),
                "unsupported": self.overlap.unsupported,
            },
            "warnings": self.warnings,
            "notes": list(self.config.notes),
            "settings": self.settings,
        }

    def to_frame(self) -> "pd.DataFrame":
        """A row for each radius."""
        import pandas as pd

        frame = pd.DataFrame([each.to_dict() for each in self.values], dtype=float)
        frame.insert(0, "policy", self.name)
        if self.differences is not None:
            leads = pd.DataFrame([each.to_dict() for each in self.differences], dtype=float).drop(columns="delta")
            frame = frame.join(leads.add_prefix("difference_").rename(columns={"difference_value": "difference"}))
        return frame

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, position: int) -> RobustValue:
        return self.values[position]

    def __repr__(self) -> str:
        return f"Evaluation({self.name}; {'; '.join(f'delta {each.delta:g}: {each}' for each in self.values)})"


class Comparison(Result):
    """Several policies on one log. Index it by position or by a policy's name."""

    def __init__(self, policies: Sequence[Evaluation]) -> None:
        self.policies = tuple(policies)

    @property
    def failed_checks(self) -> list[FailedCheck]:
        return self.policies[0].failed_checks

    def document(self) -> Document:
        return Document(
            title=f"Evaluation of {len(self)} policies",
            verdict=list(wording.ranking(self.policies)),
            warnings=list(dict.fromkeys(warning for each in self.policies for warning in each.warnings)),
            sections=wording.side_by_side(self.policies),
            charts=lambda: [robust_chart(self.policies)],
            settings={"policies": listing(each.name for each in self), **self.policies[0].settings},
        )

    def to_dict(self) -> dict[str, Any]:
        failed = [check.to_dict() for check in self.failed_checks]
        return {
            "rows": self.policies[0].rows,
            "failed_checks": failed,
            "policies": [each.to_dict() for each in self.policies],
        }

    def to_frame(self) -> "pd.DataFrame":
        """A row for each policy and radius."""
        import pandas as pd

        return pd.concat([each.to_frame() for each in self.policies], ignore_index=True)

    def __len__(self) -> int:
        return len(self.policies)

    def __iter__(self) -> Iterator[Evaluation]:
        return iter(self.policies)

    def __getitem__(self, which: int | str) -> Evaluation:
        return {each.name: each for each in self.policies}[which] if isinstance(which, str) else self.policies[which]

    def __repr__(self) -> str:
        return f"Comparison({listing(map(repr, self.policies))})"
