"""The sentences that an evaluation leads with: the verdict first, and then whatever else was asked."""

import math
from collections.abc import Iterator, Sequence

from banditsim.errors import listing
from banditsim.offline.radii import LARGEST_BREAK_EVEN, radius_example
from banditsim.offline.results.findings import Findings
from banditsim.offline.results.records import Across, BreakEven
from banditsim.offline.verdicts import verdict
from banditsim.report.document import State
from banditsim.report.outcome import percent
from banditsim.stats.plays import FailedCheck

SHIFT_WORDS = {"joint": "contexts and outcomes shift", "covariate": "the mix of contexts shifts"}
VERDICT_WORDS = {True: "better", False: "worse", None: "unclear"}
_FAULTS = {
    "counts": "the counts of the actions contradict the propensities",
    "time": "the counts of the actions contradict the propensities over time",
    "answers": "one action's rewards are being lost",
    "steps": "some steps occur twice",
    "context": "the context predicts the action",
    "independence": "the rows are not independent",
}
_ACROSS = "--across COL says what a new site or period would reach"
CHECK_THE_DATA = State("doubt", "Check the data")
NO_VERDICT = State("continue", "No verdict")


def state(found: Findings) -> State | None:
    """The verdict on a policy at a glance. Without a baseline that differs from it, there is none to give."""
    if found.failed_checks:
        return CHECK_THE_DATA
    if found.lead is None or found.same_policy:
        return None
    if found.better is None:
        return NO_VERDICT
    return State("settled", "Better than the baseline") if found.better else State("negative", "Keep the baseline")


def no_verdict(failed: Sequence[FailedCheck]) -> Iterator[str]:
    for check in failed:
        fault = _FAULTS.get(check.name, "the log fails a check of its design")
        through = f" (see {listing(check.columns)})" if check.columns else ""
        yield f"No verdict: {fault}{through}. The figures below cannot be trusted until that is mended."


def baseline_name(found: Findings) -> str:
    target = found.contrast.estimators[-1].policy.target
    return "the logging policy" if target.is_logged else target.name


def scope(found: Findings) -> str:
    offered = found.contrast.offered
    return (
        ""
        if offered is None
        else f" on the {percent(len(offered) / found.rows)} of rows where the actions were available"
    )


def _comparative(better: bool | None) -> str:
    return "not clearly better or worse" if better is None else VERDICT_WORDS[better]


def answer(found: Findings, subject: str | None = None) -> Iterator[str]:
    """The verdict with no shift, and the figures behind it."""
    subject = subject or found.name
    outcome = found.outcome
    plain = found.unshifted
    where = scope(found) + ("" if found.population is None else " in the logged population")
    if plain.difference is None or plain.baseline is None:
        yield f"The {outcome.measure} of {subject}{where} is {outcome.in_words(plain, found.level)}."
    elif found.same_policy:
        yield f"{subject} and {baseline_name(found)} are the same policy{where}."
        yield f"Its {outcome.measure} is {outcome.in_words(plain, found.level)}."
    else:
        yield f"{subject} is {_comparative(found.better)} than {baseline_name(found)}{where}."
        difference = outcome.in_words(plain.difference, found.level, change=True)
        if plain.value is None or plain.baseline.value is None:
            yield f"The difference in {outcome.measure} is {difference}."
        else:
            ours, theirs = (outcome.number(each.value, plain.se) for each in (plain, plain.baseline))
            yield f"Its {outcome.measure} is {ours} against {theirs}, a difference of {difference}."
        yield from reservations(found)


def reservations(found: Findings) -> Iterator[str]:
    """What a difference whose interval excludes 0 has to survive."""
    if found.lead is None or verdict(found.lead.unshifted(found.level)) is None:
        return
    missing = found.question.checks.missing_rewards(found.lead.policy.policy, found.lead.baseline.policy)
    if verdict(found.lead.unshifted(found.level), margins=missing) is None:
        yield "Rewards that came late, or are missing, could undo this difference."
    confounding = found.confounding
    if confounding is None:
        return
    error = found.lead.unshifted(found.level).se
    undoes, removed, allowed = (
        found.outcome.amount(each, error) for each in (confounding.undoes, confounding.removed, confounding.allowed)
    )
    said = f"Propensities are estimated, and leftover confounding of {undoes} would undo this difference."
    if confounding.allowed > (error or 0.0) / 10:
        said += f" Adjusting for the context moved it by {removed}, so a verdict must survive {allowed}."
    else:
        said += " Adjusting for the context hardly moved it, so it is an effect only if the actions were randomised."
    yield said


def _population(found: Findings) -> Iterator[str]:
    there = found.population
    if there is None:
        return
    outcome = found.outcome
    if there.difference is not None and not found.same_policy:
        difference = outcome.in_words(there.difference, found.level, change=True)
        yield f"In the new population, it is {_comparative(there.better)}: the difference is {difference}."
    yield (
        f"Allowing only for the new population's mix of contexts, the {outcome.measure} of {found.name} there is "
        f"{outcome.in_words(there, found.level)}. Between sites or periods the outcomes shift too, which contexts "
        f"cannot show; {_ACROSS}."
    )


def new_group(across: Across) -> str:
    return f"a new {across.column}" if across.kind == "group" else f"a new {across.kind}"


def across_sentences(found: Findings, across: Across, subject: str) -> Iterator[str]:
    outcome = found.outcome
    error = abs(across.mean - across.value) / 4
    bound = "at most" if outcome.is_cost else "at least"
    value = outcome.number(across.value, error)
    chance = "" if across.differ else ", and they differ by no more than chance would make them"
    yield (
        f"In {new_group(across)}, the {outcome.measure} of {subject} would be {bound} {value} with "
        f"{100 * found.level:g}% probability. A typical one of the {across.groups:,} in the log has "
        f"{outcome.number(across.mean, error)}{chance}."
    )
    if across.difference is not None and across.difference != 0:
        amount = outcome.amount(across.difference, error)
        if outcome.number_in_units(across.difference) > 0:
            yield f"With the same probability, it would beat {baseline_name(found)} there by at least {amount}."
        else:
            yield f"It could be worse than {baseline_name(found)} there, by up to {amount}."


def across_radius(found: Findings, across: Across) -> str:
    if across.delta is None:
        return f"No radius of the {found.question.shift} ball goes as far as the bound on its {found.outcome.measure}."
    return f"The bound on its {found.outcome.measure} amounts to a shift of radius {across.delta:.2g}."


def _radius_text(delta: float | None) -> str:
    return f"at every radius up to {LARGEST_BREAK_EVEN:g}" if delta is None else f"up to radius {delta:.3g}"


def _holds_up_to(claim: str, radii: BreakEven, level: float) -> str:
    if radii.withheld and radii.delta is None:
        return f"{claim} at a radius that the log cannot show."
    if radii.withheld:
        sure = "but no radius is sure, because the bound under shift is withheld"
    elif radii.confident_delta == 0:
        sure = "but the log is sure of no radius"
    else:
        sure = f"and {_radius_text(radii.confident_delta)} with {100 * level:g}% confidence"
    return f"{claim} {_radius_text(radii.delta)} by the estimate, {sure}."


def _threshold(found: Findings) -> Iterator[str]:
    radii = found.break_even.get("threshold")
    if radii is None:
        return
    threshold = f"the threshold {found.outcome.number(found.question.threshold)}"
    if radii.delta == 0:
        yield f"It does not beat {threshold}, even with no shift."
    else:
        yield _holds_up_to(f"It beats {threshold}", radii, found.level)


def worst_case(found: Findings) -> Iterator[str]:
    featured = found.featured
    if featured.delta and featured.value is not None:
        shift = f"If {SHIFT_WORDS[found.question.shift]} by up to radius {featured.delta:g}"
        yield f"{shift}, its {found.outcome.measure} is at worst {found.outcome.in_words(featured, found.level)}."


def cap_words(found: Findings) -> str:
    low, high = (format(each, ".4g") for each in found.caps or (-math.inf, math.inf))
    if low == "-inf":
        return f"capped at {high}"
    return f"counted as at least {low}" if high == "inf" else f"kept between {low} and {high}"


def capped_case(found: Findings, capped: Findings | None) -> Iterator[str]:
    """Not where only the baseline's tail asks for the cap, which would then understate the policy for no gain."""
    if capped is not None and found.featured.delta and found.featured.width is None:
        value = capped.outcome.in_words(capped.at(found.featured.delta), found.level)
        yield f"With each outcome {cap_words(found)}, it is at worst {value}."


def _shift_in_brief(found: Findings) -> str:
    radii = found.break_even.get("baseline") if found.better else None
    if radii is None or not radii.confident_delta:
        return f"That holds for a population like the logged one; {_ACROSS}."
    return (
        f"The lead survives shift up to radius {radii.confident_delta:.2g}, which allows "
        f"{radius_example(radii.confident_delta)}; {_ACROSS}."
    )


def leading_sentences(found: Findings, capped: Findings | None) -> Iterator[str]:
    if found.failed_checks:
        yield from no_verdict(found.failed_checks)
        return
    yield from answer(found)
    yield from _population(found)
    if found.across is not None:
        yield from across_sentences(found, found.across, found.name)
        yield across_radius(found, found.across)
    if found.question.asks_about_shift:
        yield from worst_case(found)
        yield from capped_case(found, capped)
        if found.better and "baseline" in found.break_even:
            yield _holds_up_to("The lead survives shift", found.break_even["baseline"], found.level)
    elif found.across is None and found.population is None and found.question.threshold is None:
        yield _shift_in_brief(found)
    yield from _threshold(found)


def common_radius(policies: Sequence[Findings]) -> float:
    """The radius at which several policies are set side by side, or 0 if shift was not asked about."""
    first = policies[0]
    return (
        min(each.featured.delta for each in policies) if first.question.asks_about_shift and not first.across else 0.0
    )


def _sure(verdicts: Sequence[tuple[str, bool | None]], baseline: str) -> str:
    said = []
    for is_better in (True, False):
        names = [name for name, better in verdicts if better is is_better]
        if names:
            said.append(f"Surely {VERDICT_WORDS[is_better]} than {baseline}: {listing(names)}.")
    return " ".join(said) or f"None is clearly better or worse than {baseline}."


def ranking(policies: Sequence[Findings]) -> Iterator[str]:
    """Which policies differ surely from the baseline, and which one leads with no shift and under shift."""
    first = policies[0]
    if first.failed_checks:
        yield from no_verdict(first.failed_checks)
        return
    outcome = first.outcome
    if first.lead is not None:
        yield _sure([(each.name + scope(each), each.better) for each in policies], baseline_name(first))
    if first.lead is not None and first.population is not None:
        verdicts = [(each.name, each.population.better) for each in policies if each.population is not None]
        yield _sure(verdicts, f"{baseline_name(first)} in the new population's mix of contexts")
    known = [each for each in policies if each.overlap.gives_value]
    if known:
        best = max(known, key=lambda each: outcome.number_in_units(each.unshifted.value or 0.0))
        yield f"{best.name} looks best: its {outcome.measure} is {outcome.in_words(best.unshifted, first.level)}."
    delta = common_radius(policies)
    if known and delta:
        best = max(known, key=lambda each: each.estimator.value(delta))
        worst = outcome.in_words(best.at(delta), first.level)
        yield f"In its own worst case at radius {delta:g}, {best.name} looks best, with {worst}."
    if first.lead is None:
        yield "To see whether one policy's lead over another is more than chance, give the other as the baseline."
