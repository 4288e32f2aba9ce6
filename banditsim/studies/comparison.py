"""Settings compared run by run. Replication i met the same contexts and noise in each, so differences are paired."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from banditsim.interval import Interval
from banditsim.studies.grid import name_of
from banditsim.studies.metrics import PAIRED, Estimate, Summary, mean

FEW_GROUPS = 3  # up to this many are told one by one, and more are summed up first


def difference(summary: Summary, against: Summary, measure: str) -> Estimate:
    return mean(summary.final[PAIRED[measure]] - against.final[PAIRED[measure]])


def half_width(figure: Estimate, level: float) -> Any:
    """Student's, since a comparison may rest on few runs."""
    from scipy.special import stdtrit

    return stdtrit(figure.count - 1.0, 0.5 + level / 2) * figure.error


def interval_of(figure: Estimate, level: float) -> Interval:
    radius = half_width(figure, level)
    return Interval(figure.value, figure.error, figure.value - radius, figure.value + radius)


class Ranking(NamedTuple):
    best: Summary
    rival: Summary  # the runner-up or, if `best` is not clearly ahead of all, the first that it is not ahead of
    lead: Interval  # the rival minus the best
    clear: bool


class Group(NamedTuple):
    """Settings that differ along one axis only, such as the agents on one data set. The first is the reference."""

    name: str
    axis: str
    members: list[Summary]

    def label(self, member: Summary) -> str:
        return name_of({self.axis: member.setting.labels[self.axis]})

    @property
    def measure(self) -> str | None:
        """What ranks the members, lower being better. Nothing does if they differ in their world or their length."""
        first = self.members[0].setting
        if any(m.setting.world is not first.world or m.setting.steps != first.steps for m in self.members):
            return None
        return "steps" if any(member.any_stopped for member in self.members) else "regret"

    def like_with_like(self) -> "Group":
        """If only some members have a monitor that cut runs short, the others: their regrets can be compared."""
        unwatched = [member for member in self.members if not member.stops.stopped]
        if not unwatched or not any(member.any_stopped for member in self.members):
            return self
        return self._replace(members=unwatched)

    def ranking(self, measure: str) -> Ranking:
        """The best is clear if a two-sided interval sets it apart from each other member.

        That needs no correction for the number of members, or for having picked the best from the same runs: Hung and
        Fithian (2019), "Rank verification for exponential families".
        """
        best, *others = sorted(self.members, key=lambda member: member.run[measure].value)
        leads = [(other, interval_of(difference(other, best, measure), best.config.level)) for other in others]
        unclear = [(other, lead) for other, lead in leads if not (lead.lower or 0) > 0]
        return Ranking(best, *(unclear or leads)[0], not unclear)


def default_axis(varied: Sequence[str]) -> str | None:
    """The agent, or else the first axis that leaves the world alone."""
    return min(varied, key=lambda axis: (axis != "agent", axis.split(".")[0] != "agent", "world" in axis), default=None)


def groups_along(summaries: Sequence[Summary], axis: str | None, varied: Sequence[str]) -> list[Group]:
    if axis not in varied:
        return []
    members: dict[tuple[Any, ...], list[Summary]] = {}
    for summary in summaries:
        others = tuple((name, summary.setting.labels[name]) for name in varied if name != axis)
        members.setdefault(others, []).append(summary)
    return [Group(name_of(dict(others)), str(axis), some) for others, some in members.items()]


def regret_ratios(groups: Sequence[Group]) -> dict[str, Interval]:
    """Each other member's regret over the reference's: the geometric mean over groups, which may differ in scale.

    The interval is the delta method's over replications. It speaks of these worlds, and not of others like them.
    """
    if len({tuple(map(group.label, group.members)) for group in groups}) > 1:
        return {}
    regrets = np.array([[member.final["regret"] for member in group.members] for group in groups])
    regrets = regrets[regrets.mean(axis=2).min(axis=1) > 0]
    if not len(regrets):
        return {}
    means = regrets.mean(axis=2, keepdims=True)
    logs = (np.log(means) + regrets / means).mean(axis=0)  # members x replications
    ratios = {}
    for member, row in zip(groups[0].members[1:], logs[1:] - logs[0], strict=True):
        figure = mean(row)
        radius = half_width(figure, member.config.level)
        value, lower, upper = np.exp([figure.value, figure.value - radius, figure.value + radius])
        ratios[groups[0].label(member)] = Interval(value, value * figure.error, lower, upper)
    return ratios
