"""Everything that is decided about an experiment before it starts."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict, Unpack

from banditsim.agents.base import Agent, Decay
from banditsim.agents.loading import BUILT_IN as BUILT_IN_AGENTS
from banditsim.agents.loading import as_agent, built_in_name, load_agent
from banditsim.data.labels import find_label
from banditsim.errors import InputError, check_choice, check_count, check_number
from banditsim.interval import z_score
from banditsim.online.engine.exploration import check_exploration, is_river_classifier
from banditsim.online.estimators.averages import Estimator
from banditsim.online.monitors import BUILT_IN, Drift, Futility, Success, rule_name

_PLAIN = ("seed", "level", "exploration", "variance", "sequence", "bounds")


class ConfigOptions(TypedDict, total=False):
    """Options that simulations, live experiments and log monitors share.

    seed: of the agent's draws and, in a simulation, of the world's.
    level: the confidence level of every interval and sequence.
    exploration: "exact", "share", "logistic", "constant", a constant probability of exploring, or a river classifier.
    variance: of `dream`; "sample" or "published".
    sequence: "asymptotic", or "finite" to use no normal approximation anywhere.
    bounds: the lowest and highest possible reward. One of them may be None.
    stop_below, stop_above: thresholds for futility and success.
    monitors: any of `banditsim.monitors`, or your own.
    sticky: keep each unit on its first action, and compare actions by each unit's total reward.
    estimators: your own `Estimator`s, to stand beside `dream`.
    """

    seed: int
    level: float
    exploration: Any
    variance: str
    sequence: str
    bounds: Sequence[float | None] | None
    stop_below: float | None
    stop_above: float | None
    monitors: Sequence[Any]
    sticky: bool
    estimators: Sequence[Estimator]


def check_bounds(bounds: Any) -> tuple[float, float] | None:
    """A pair of which one side may be infinite, or None."""
    if bounds is None:
        return None
    if isinstance(bounds, str) or not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise InputError(f"bounds must be the lowest and the highest reward, not {bounds!r}.")
    low, high = bounds
    low = -math.inf if low in (None, -math.inf) else check_number("The lower of bounds", low)
    high = math.inf if high in (None, math.inf) else check_number("The upper of bounds", high, above=low)
    return None if (low, high) == (-math.inf, math.inf) else (low, high)


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, Iterable) else [given]


@dataclass
class Config:
    agent: Agent
    seed: int = 0
    level: float = 0.95
    exploration: Any = "exact"
    variance: str = "sample"
    sequence: str = "asymptotic"
    bounds: Any = None
    sticky: bool = False
    rules: dict[str, Any] = field(default_factory=dict)  # the built-in monitors, by `rule_name`
    monitors: list[Any] = field(default_factory=list)  # those that run in Python
    estimators: list[Estimator] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)  # those that it began with, where today's are others

    @classmethod
    def of(cls, agent: Any, **options: Unpack[ConfigOptions]) -> "Config":
        given: dict[str, Any] = {
            check_choice("An option", name, ConfigOptions.__annotations__): value for name, value in options.items()
        }
        monitors = _as_list(given.pop("monitors", None))
        for name, kind in (("stop_below", Futility), ("stop_above", Success)):
            if (threshold := given.pop(name, None)) is not None:
                monitors.append(kind(threshold))
        config = cls(as_agent("ucb" if agent is None else agent), **given)
        for monitor in monitors:
            if (rule := rule_name(monitor)) is None:
                config.monitors.append(monitor)
            elif config.rules.setdefault(rule, monitor) != monitor:
                raise InputError(f"There are two {rule} monitors. Keep one.")
        return config

    def __post_init__(self) -> None:
        self.seed, self.bounds = check_count("seed", self.seed, at_least=0), check_bounds(self.bounds)
        z_score(self.level)
        check_exploration(self.exploration)
        check_choice("variance", self.variance, ("sample", "published"))
        if check_choice("sequence", self.sequence, ("asymptotic", "finite")) == "finite" and self.bounds is None:
            raise InputError("The finite-sample sequence needs bounds: the lowest and the highest possible reward.")
        if self.sticky not in (True, False):
            raise InputError(f"sticky must be true or false, not {self.sticky!r}.")
        self.estimators = _as_list(self.estimators)
        if not all(isinstance(estimator, Estimator) for estimator in self.estimators):
            raise InputError("Each of estimators must be an instance of a subclass of banditsim.Estimator.")

    def named_actions(self) -> dict[str, Any]:
        """The labels of the "baseline" and the "control", where monitors have them."""
        baseline = self.rules.get("baseline")
        winner = self.rules.get("winner")
        labels = {"baseline": baseline and baseline.action, "control": winner and winner.control}
        return {role: label for role, label in labels.items() if label is not None}

    def check_named(self, actions: Sequence[Any]) -> None:
        for label in self.named_actions().values():
            find_label(actions, label)

    @property
    def stops_on_drift(self) -> bool:
        return "drift" in self.rules or any(isinstance(monitor, Drift) for monitor in self.monitors)

    @property
    def guardrails(self) -> list[Any]:
        return [rule for name, rule in self.rules.items() if name.startswith("guardrail ")]

    def to_json(self) -> dict[str, Any]:
        """Plain values. A user's own agent, model or monitor appears by name only: code is never stored."""
        return {
            "agent": built_in_name(self.agent) or f"your {self.agent.name}",
            "agent_options": self.agent.options(),
            **{name: getattr(self, name) for name in _PLAIN},
            "exploration": "your classifier" if is_river_classifier(self.exploration) else self.exploration,
            "bounds": self.bounds and [bound if math.isfinite(bound) else None for bound in self.bounds],
            "sticky": self.sticky,
            "rules": {name: {} if name == "drift" else asdict(rule) for name, rule in self.rules.items()},
            "monitors": ["your own"] * len(self.monitors),
            "estimators": [estimator.name for estimator in self.estimators],
        }

    @classmethod
    def from_json(
        cls, stored: dict[str, Any], *, agent: Any = None, monitors: Any = None, estimators: Any = None
    ) -> "Config":
        if agent is None and stored["agent"] not in BUILT_IN_AGENTS:
            raise InputError(f"It was run by {stored['agent']}, and files hold no code. Give it again as agent=.")
        if monitors is None and "your own" in stored["monitors"]:
            raise InputError("It had monitors of your own, and files hold no code. Give them again as monitors=.")
        if estimators is None and stored["estimators"]:
            raise InputError("It had estimators of your own, and files hold no code. Give them again as estimators=.")
        rules = {name: BUILT_IN[name.split()[0]](**options) for name, options in stored["rules"].items()}
        for monitor in _as_list(monitors):
            name = rule_name(monitor)
            if name is not None and not _same_rule(monitor, rules.get(name)):
                raise InputError("Its thresholds are part of it, and monitors= cannot change them.")
        return cls(
            load_agent(stored["agent"], **stored["agent_options"]) if agent is None else as_agent(agent),
            **{name: stored[name] for name in _PLAIN},
            sticky=stored["sticky"],
            rules=rules,
            monitors=[monitor for monitor in _as_list(monitors) if rule_name(monitor) is None],
            estimators=estimators,
        )

    def settings(self) -> dict[str, object]:
        """For a report."""
        stored = self.to_json()
        options = {
            name: str(Decay(**value)) if isinstance(value, dict) and "power" in value else value
            for name, value in stored["agent_options"].items()
        }
        shown = {name: stored[name] for name in (*_PLAIN, *(name for name in ("sticky", "estimators") if stored[name]))}
        return {"agent": self.agent.name, **self.agent.own_options(), **options, **shown, **stored["rules"]}


def _same_rule(given: Any, stored: Any) -> bool:
    """An option that is left to its default of None takes the stored value."""
    if stored is None or given == stored:
        return stored is not None
    return all(value is None or value == getattr(stored, name) for name, value in vars(given).items())
