"""What `evaluate` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from banditsim.errors import listing
from banditsim.interval import defined
from banditsim.offline.results import sentences, tables
from banditsim.offline.results.charts import charts, robust_chart
from banditsim.offline.results.diagnostics import warnings_of
from banditsim.offline.results.findings import Findings
from banditsim.offline.results.records import RobustValue
from banditsim.report.document import Document
from banditsim.report.result import Result
from banditsim.stats.plays import FailedCheck

if TYPE_CHECKING:
    import pandas as pd


class Evaluation(Findings, Result):
    """One policy's value at each radius. `value`, `se`, `lower` and `upper` are those of the first radius."""

    @property
    def warnings(self) -> list[str]:
        return warnings_of(self)

    @cached_property
    def capped(self) -> "Evaluation | None":
        """Where a heavy tail leaves a figure under shift without a bound, the evaluation of outcomes kept in `caps`."""
        return None if self.caps is None else Evaluation(*self.capped_contrast(*self.caps))

    def document(self) -> Document:
        return Document(
            title=f"Evaluation of {self.name}",
            verdict=list(sentences.leading_sentences(self, self.capped)),
            warnings=self.warnings,
            sections=[*tables.own_sections(self, self.capped), *tables.notes_section(self.question)],
            charts=lambda: list(charts(self)),
            settings={"policy": self.name, **self.settings},
            state=sentences.state(self),
        )

    def capped_figures(self) -> dict[str, Any] | None:
        """The figures of `capped` as JSON values."""
        capped = self.capped
        if capped is None or self.caps is None:
            return None
        low, high = self.caps
        return {
            "lowest": defined(low),
            "highest": defined(high),
            "values": [each.to_dict() for each in capped.values],
            "difference": capped.differences and [each.to_dict() for each in capped.differences],
        }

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
        if self.across is not None:
            found["across"] = self.across.to_dict()
        return found | {
            "better": self.better,
            "same_policy": self.same_policy,
            "confounding": self.confounding and asdict(self.confounding),
            "capped": self.capped_figures(),
            "failed_checks": [check.to_dict() for check in self.failed_checks],
            "groups": None if self.groups is None else [each.to_dict() for each in self.groups],
            "failed_group_check": self.failed_group_check and self.failed_group_check.to_dict(),
            "guardrails": [each.to_dict() for each in self.guardrails],
            "where_available": self.where_available and self.where_available.to_dict(),
            "break_even": {kind: asdict(radii) for kind, radii in self.break_even.items()},
            "favoured": None if self.favoured is None else [asdict(group) for group in self.favoured],
            "diagnostics": {
                "matched_rows": self.overlap.matched.count,
                "mean_weight": self.overlap.mean_weight,
                "largest_weights": self.overlap.largest_weights(),
                "unsupported": self.overlap.unsupported,
            },
            "warnings": self.warnings,
            "notes": self.question.notes,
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
        return len(self.radii)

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
        sections = [tables.side_by_side(self.policies)]
        sections += tables.groups_side_by_side(self.policies, [each.name for each in self])
        for each in self:
            own = tables.own_sections(each, each.capped)
            sections += [replace(part, heading=f"{each.name}: {part.heading}", detail=True) for part in own]
        return Document(
            title=f"Evaluation of {len(self)} policies",
            verdict=list(sentences.ranking(self.policies)),
            warnings=list(dict.fromkeys(warning for each in self.policies for warning in each.warnings)),
            sections=[*sections, *tables.notes_section(self.policies[0].question)],
            charts=lambda: [robust_chart(self.policies)],
            settings={"policies": listing(each.name for each in self), **self.policies[0].settings},
            state=sentences.CHECK_THE_DATA if self.failed_checks else None,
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
