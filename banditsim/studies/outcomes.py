"""What came of one setting, and of pairs of settings."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from banditsim.interval import defined
from banditsim.studies import measures
from banditsim.studies.measures import OPTIMAL, OWN, Figure
from banditsim.studies.settings import Setting
from banditsim.studies.sheets import Sheet

TIDY_COLUMNS = ("step", "subject", "target", "measure", "value", "error", "runs")


class Outcome:
    """Figures are of the runs' ends, and are worked out when first asked for."""

    def __init__(self, setting: Setting, sheet: Sheet) -> None:
        self.setting, self.sheet, self.design = setting, sheet, setting.plan()[0]
        self.final = sheet.final()
        self.estimator = functools.cache(functools.partial(measures.of_estimator, self.final))

    @functools.cached_property
    def run(self) -> dict[str, Figure]:
        return measures.of_runs(self.final)

    @functools.cached_property
    def stops(self) -> measures.Stops:
        return measures.of_monitors(self.final, self.setting)

    def tidy_rows(self) -> Iterator[tuple[Any, ...]]:
        """At each look, the figures of the runs that were followed; at the end, those of all runs."""
        history, looks, last = self.sheet.history(), self.sheet.looks, self.setting.steps
        if looks:
            for *names, figure in measures.everything(history, self.setting):
                yield from ((step, *names, *cells) for step, *cells in zip(looks, *figure, strict=False))
        for *names, figure in measures.everything(self.final, self.setting):
            yield last, *names, float(figure.value), float(figure.error), int(figure.count)
        for name, figure in measures.since_last_look(history).items():
            yield from ((step, "run", OWN, name, *cells) for step, *cells in zip([*looks, last], *figure, strict=True))

    def _headlines(self, estimators: Sequence[str]) -> dict[str, Any]:
        named = dict.fromkeys(("dream", "current", *estimators))
        found: dict[str, Any] = {
            measure: {name: self.estimator(name)[measure] for name in named}
            for measure in ("coverage", "width", "bias", "se_ratio")
        }
        found["coverage"]["optimal"] = self.estimator("dream", OPTIMAL)["coverage"]
        never = Figure(0.0, 0.0, self.sheet.replications)
        found["stopped"] = {"futility": never, "success": never} | self.stops.stopped
        return found | {"stop_step": self.stops.stop_step, "false_stop": self.stops.false_stop}

    def to_dict(self, estimators: Sequence[str]) -> dict[str, Any]:
        headlines = self._headlines(estimators)
        runs = {name: figure for name, figure in self.run.items() if name != "steps"}

        def part(field: str) -> dict[str, Any]:
            nested = {
                key: {n: defined(getattr(f, field)) for n, f in group.items()} for key, group in headlines.items()
            }
            return nested | {name: defined(getattr(figure, field)) for name, figure in runs.items()}

        facts = {"steps": self.setting.steps, "actions": list(self.setting.world.actions)}
        return facts | part("value") | {"monte_carlo_error": part("error")}


class Contrast(NamedTuple):
    """A setting minus the one that differs from it only in having the first value of an axis, run by run."""

    outcome: Outcome
    against: Outcome
    figures: dict[str, Figure]


def contrasts(outcomes: Sequence[Outcome], axis: str) -> list[Contrast]:
    firsts: dict[tuple[Any, ...], Outcome] = {}
    found = []
    for outcome in outcomes:
        others = tuple(label for name, label in outcome.setting.labels.items() if name != axis)
        if (first := firsts.setdefault(others, outcome)) is not outcome:
            gaps = {name: outcome.final[column] - first.final[column] for name, column in measures.PAIRED.items()}
            found.append(Contrast(outcome, first, {name: measures.mean(gap) for name, gap in gaps.items()}))
    return found
