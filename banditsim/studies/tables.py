"""A study's tables."""

from collections.abc import Sequence

from banditsim.report.document import Grid, Section
from banditsim.studies.measures import OPTIMAL
from banditsim.studies.outcomes import Contrast, Outcome
from banditsim.studies.wording import give_or_take, percent

_MEANINGS = {
    "dream": "dream estimates the average value of the greedy policies used so far",
    "current": "current estimates the value of the last greedy policy",
    "sequence": "sequence is dream with bounds that hold however often you look",
    "mean_reward": "mean_reward is the plain average reward, judged like dream",
    "ipw": "ipw is inverse weighting, judged like dream",
    "direct": "direct is the model alone, judged like dream",
}

Row = tuple[Outcome, list[object]]


def _grid(columns: list[str], rows: Sequence[Row], *, labelled: bool) -> Grid:
    if not labelled:
        return Grid(columns, [cells for _, cells in rows])
    return Grid(["setting", *columns], [[outcome.setting.name, *cells] for outcome, cells in rows])


def _intervals(outcomes: Sequence[Outcome], estimators: Sequence[str]) -> Section:
    def row(outcome: Outcome, name: str) -> Row:
        own, optimal = outcome.estimator(name), outcome.estimator(name, OPTIMAL)["coverage"]
        figures = map(give_or_take, (own["bias"], own["se_ratio"], own["width"]))
        return outcome, [name, give_or_take(own["coverage"], as_share=True), *figures, percent(optimal.value)]

    notes = [
        "; ".join(_MEANINGS[name] for name in estimators) + ".",
        "se / spread is the reported standard error over the real one, and should be near 1. ± is one Monte Carlo "
        "standard error. An interval can hold the optimal value only once the agent has nearly learnt the best policy.",
    ]
    columns = ["interval", "coverage", "bias", "se / spread", "width", "holds optimal"]
    rows = [row(outcome, name) for name in estimators for outcome in outcomes]
    return Section("Intervals at the end of a run", _grid(columns, rows, labelled=len(outcomes) > 1), notes=notes)


def _learning(outcomes: Sequence[Outcome]) -> Section:
    def row(outcome: Outcome) -> Row:
        amounts = (give_or_take(outcome.run[name]) for name in ("regret", "mean_reward", "policy_value"))
        shares = (give_or_take(outcome.run[name], as_share=True) for name in ("exploration", "forced"))
        return outcome, [*amounts, *shares]

    columns = ["regret", "mean reward", "last policy's value", "exploring", "forced"]
    notes = ["exploring is the chance of a non-greedy action, averaged over all steps, the warm-up included."]
    return Section("Learning", _grid(columns, list(map(row, outcomes)), labelled=len(outcomes) > 1), notes=notes)


def _stopping(outcomes: Sequence[Outcome]) -> list[Section]:
    rows: list[Row] = []
    for outcome in outcomes:
        stopped, steps, mistakes = outcome.stops
        for name, share in stopped.items():
            wrong = give_or_take(mistakes[name], as_share=True) if name in mistakes else "n/a"
            rows.append((outcome, [name, give_or_take(share, as_share=True), give_or_take(steps[name]), wrong]))
    notes = [
        "Shares are of all runs. A stop is false if the true values contradict it; for futility, if the best possible "
        "policy reaches the threshold, even where the model could not learn that policy."
    ]
    grid = _grid(["monitor", "stopped", "mean step", "false stops"], rows, labelled=len(outcomes) > 1)
    return [Section("Stopping", grid, notes=notes)] if rows else []


def _differences(axis: str, paired: Sequence[Contrast]) -> Section:
    shown = {"regret": "regret", "mean_reward": "mean reward", "policy_value": "last policy's value"}
    if any(figures["steps"].value for *_, figures in paired):
        shown["steps"] = "steps"
    rows = [(outcome, [give_or_take(figures[name]) for name in shown]) for outcome, _, figures in paired]
    notes = ["Run by run, on the same contexts and noise. A difference past twice its ± is more than chance."]
    heading = f"Differences from {axis} {paired[0].against.setting.labels[axis]}"
    return Section(heading, _grid(list(shown.values()), rows, labelled=True), notes=notes)  # type: ignore[arg-type]


def sections(
    outcomes: Sequence[Outcome], estimators: Sequence[str], axis: str, paired: Sequence[Contrast]
) -> list[Section]:
    differences = [_differences(axis, paired)] if paired else []
    return [*_stopping(outcomes), _intervals(outcomes, estimators), _learning(outcomes), *differences]
