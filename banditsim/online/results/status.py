"""An experiment's figures as a result: text, JSON, a data frame, a report and files."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from banditsim.models.base import ModelPolicy
from banditsim.online.estimators.base import Figures
from banditsim.online.estimators.rules import Stop
from banditsim.online.results import cautions, charts, tables
from banditsim.online.results.conclusions import Conclusions
from banditsim.online.results.summary import Summary
from banditsim.online.results.trace import save_trace, trace_at
from banditsim.online.results.verdict import verdict
from banditsim.outputs import check_outputs, strict_json, write_text
from banditsim.report.document import Chart, Document, Section
from banditsim.report.result import Result

if TYPE_CHECKING:
    import pandas as pd

RUN_FILES = ("summary.json", "report.html", "log.parquet", "trace.parquet", "policy.json")


def _stop_as_dict(stop: Stop) -> dict[str, Any]:
    return {name: value for name, value in vars(stop).items() if value is not None or name not in ("action", "metric")}


class Status(Conclusions, Result):
    title = "Experiment"
    outcome_name: str | None = None  # what the reward measures, such as "purchase"

    def _read_all(self) -> None:
        """Estimators that are read together share their pass over the rows."""
        names = ["sequence", "current", "ceiling", "baselines", "actions", *self.engine.inference.guardrails]
        self.engine.reading(self._with_gate(names + ["personalising"] * bool(self.engine.schema.names)))

    def to_dict(self) -> dict[str, Any]:
        with self._lock:
            self._read_all()
            stop = self.verdict
            gain = self.gain
            personalising = self.personalising
            own = self.estimates
            guardrails = {
                metric: table
                | {"mean": table["mean"].to_dict()}
                | {"by_action": [{"action": action, **mean.to_dict()} for action, mean in table["by_action"].items()]}
                for metric, table in self.guardrails.items()
            }
            return {
                **{name: getattr(self, name) for name in ("steps", "pending", "scored", "forced", "late", "discarded")},
                "actions": list(self.actions),
                "context": list(self.engine.schema.names),
                "population": self.population,
                "mean_reward": self.mean_reward,
                "dream": self.dream.to_dict(),
                "current": self.current.to_dict(),
                "ceiling": self.ceiling,
                "sequence": self.sequence.to_dict(),
                "stretches": {name: stretch and list(stretch) for name, stretch in self.stretches.items()},
                "baselines": {name: interval.to_dict() for name, interval in self.baselines.items()},
                **({"estimates": {name: interval.to_dict() for name, interval in own.items()}} if own else {}),
                **({} if gain is None else {"gain": gain.to_dict()}),
                "arms": [arm.to_dict() for arm in self.arms],
                "winner": self.winner,
                **({} if self.control is None else {"beats_control": self.beats_control}),
                "personalising": personalising and personalising.to_dict(),
                **({"guardrails": guardrails} if guardrails else {}),
                "supported": self.supported,
                "changes": self.changes,
                "failed_checks": [check.to_dict() for check in self.failed_checks],
                "stopped": self.stopped,
                "contradicted": self.contradicted,
                "verdict": None if stop is None else _stop_as_dict(stop),
                "warnings": self.warnings,
            }

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        intervals = {"dream": self.dream, "current": self.current, "sequence": self.sequence}
        intervals |= self.baselines | self.estimates
        return pd.DataFrame([{"estimate": name, **interval.to_dict()} for name, interval in intervals.items()])

    @property
    def trace(self) -> "pd.DataFrame":
        """The intervals after each decision, up to the oldest pending one."""
        import pandas as pd

        with self._lock:
            return pd.DataFrame(trace_at(self), copy=False)

    @property
    def warnings(self) -> list[str]:
        with self._lock:
            return cautions.warnings(self)

    def settings(self) -> dict[str, object]:
        return self.engine.config.settings()

    def _sections(self, summary: Summary) -> list[Section]:
        return tables.sections(summary)

    def _charted_trace(self, summary: Summary) -> Figures | None:
        """None once the early rows have been dropped."""
        return trace_at(self, charts.charted_steps(summary)) if self.engine.has_all_rows else None

    def _charts(self, summary: Summary) -> list[Chart]:
        return charts.charts(summary, self._charted_trace(summary))

    def _summary(self) -> Summary:
        self._read_all()
        return Summary(self, self.outcome_name)

    def document(self) -> Document:
        def charts_when_asked() -> list[Chart]:
            with self._lock:
                return self._charts(self._summary())

        with self._lock:
            summary = self._summary()
            state, sentences = verdict(summary)
            sections = self._sections(summary)
            return Document(self.title, sentences, self.warnings, sections, charts_when_asked, self.settings(), state)

    def write_files(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the summary, the report, the greedy policy and, if they were kept in memory, the log and the trace."""
        paths = [Path(folder) / name for name in RUN_FILES]
        summary, report, log, trace, policy_file = paths
        check_outputs(paths, overwrite=overwrite)
        if self.engine.history.in_memory:
            self.log.save(log, overwrite=True)
            with self._lock:
                save_trace(self, trace)
        policy = self.policy
        if not isinstance(policy, ModelPolicy):
            policy.save(policy_file, overwrite=True)
        write_text(report, self.to_html())
        write_text(summary, strict_json(self.to_dict() | {"settings": self.settings()}) + "\n")

    def __repr__(self) -> str:
        figures = f"steps={self.steps}, dream={self.dream}, current={self.current}, stopped={self.stopped!r}"
        return f"{type(self).__name__}({figures})"
