"""Everything that is decided about an experiment before it starts."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict, Unpack

from banditsim.agents.base import Agent, Decay
from banditsim.agents.loading import BUILT_IN as BUILT_IN_AGENTS
from banditsim.agents.loading import as_agent, built_in_name, load_agent
from banditsim.errors import InputError, check_choice, check_count, check_number
from banditsim.interval import z_score
from banditsim.online.engine.stopping import NO_BASELINE, Watch
from banditsim.online.estimators.exploration import check_exploration, is_river_model
from banditsim.online.monitors import BUILT_IN, Drift, Futility, Success


class ConfigOptions(TypedDict, total=False):
    """Options that simulations, live experiments and log monitors share.

    seed: of the agent's draws and, in a simulation, of the world's.
    level: the confidence level of every interval and sequence.
    exploration: "exact", "share", "logistic", "constant", a constant probability of exploring, or a river classifier.
    variance: of `dream`; "sample" or "published".
    sequence: "asymptotic", or "finite" for bounded rewards.
    bounds: the lowest and highest possible reward.
    stop_below, stop_above: thresholds for futility and success.
    monitors: any of `banditsim.monitors`, or your own.
    """

    seed: int
    level: float
    exploration: Any
    variance: str
    sequence: str
    bounds: Sequence[float] | None
    stop_below: float | None
    stop_above: float | None
    monitors: Sequence[Any]


@dataclass
class Config:
    agent: Agent
    seed: int = 0
    level: float = 0.95
    exploration: Any = "exact"
    variance: str = "sample"
    sequence: str = "asymptotic"
    bounds: Any = None
    rules: dict[str, Any] = field(default_factory=dict)  # the built-in monitors, by name
    monitors: list[Any] = field(default_factory=list)  # those that run in Python

    @classmethod
    def of(cls, agent: Any, **options: Unpack[ConfigOptions]) -> "Config":
        given: dict[str, Any] = {
            check_choice("An option", name, ConfigOptions.__annotations__): value for name, value in options.items()
        }
        monitors = given.pop("monitors", None) or []
        monitors = list(monitors) if isinstance(monitors, Iterable) else [monitors]
        for name, kind in (("stop_below", Futility), ("stop_above", Success)):
            if (threshold := given.pop(name, None)) is not None:
                monitors.append(kind(threshold))
        design = cls(as_agent("ucb" if agent is None else agent), **given)
        names = {kind: name for name, kind in BUILT_IN.items()}
        for monitor in monitors:
            if type(monitor) not in names:
                design.monitors.append(monitor)
            elif design.rules.setdefault(names[type(monitor)], monitor) != monitor:
                raise InputError(f"There are two {names[type(monitor)]} monitors. Keep one.")
        return design

    def __post_init__(self) -> None:
        self.seed = check_count("seed", self.seed, at_least=0)
        z_score(self.level)
        check_exploration(self.exploration)
        check_choice("variance", self.variance, ("sample", "published"))
        check_choice("sequence", self.sequence, ("asymptotic", "finite"))
        if self.bounds is not None:
            if not hasattr(self.bounds, "__len__") or len(self.bounds) != 2:
                raise InputError(f"bounds must be the lowest and the highest reward, not {self.bounds!r}.")
            low = check_number("The lower of bounds", self.bounds[0])
            self.bounds = low, check_number("The upper of bounds", self.bounds[1], above=low)
        elif self.sequence == "finite":
            raise InputError("The finite-sample sequence needs bounds: the lowest and the highest possible reward.")

    def new_watch(self, actions: Sequence[Any]) -> Watch:
        def setting(rule: str, name: str) -> float:
            return getattr(self.rules.get(rule), name, math.nan)

        baseline = NO_BASELINE
        if "baseline" in self.rules:
            from banditsim.data.labels import find_label

            baseline = find_label(actions, self.rules["baseline"].action)
        return Watch(
            armed=bool(self.rules),
            futility=setting("futility", "threshold"),
            success=setting("success", "threshold"),
            precision=setting("precision", "radius"),
            baseline=baseline,
            share=setting("baseline", "share"),
            margin=setting("baseline", "margin"),
        )

    def to_json(self) -> dict[str, Any]:
        """Plain values. A user's own agent, model or monitor appears by name only: code is never stored."""
        return {
            "agent": built_in_name(self.agent) or f"your {self.agent.name}",
            "agent_options": self.agent.options(),
            "seed": self.seed,
            "level": self.level,
            "exploration": "your classifier" if is_river_model(self.exploration) else self.exploration,
            "variance": self.variance,
            "sequence": self.sequence,
            "bounds": self.bounds,
            "rules": {name: asdict(rule) for name, rule in self.rules.items()},
            "monitors": [
                monitor.every if type(monitor) is Drift and monitor.is_default else "your own"
                for monitor in self.monitors
            ],
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], *, agent: Any = None, monitors: Sequence[Any] | None = None) -> "Config":
        if agent is None and stored["agent"] not in BUILT_IN_AGENTS:
            raise InputError(f"It was run by {stored['agent']}, and files hold no code. Give it again as agent=.")
        if monitors is None and "your own" in stored["monitors"]:
            raise InputError("It had monitors of your own, and files hold no code. Give them again as monitors=.")
        if monitors is None:
            monitors = [Drift(every=every) for every in stored["monitors"]]
        rules = {name: BUILT_IN[name](**options) for name, options in stored["rules"].items()}
        if any(type(monitor) in BUILT_IN.values() and monitor not in rules.values() for monitor in monitors):
            raise InputError("Its thresholds are part of it, and monitors= cannot change them.")
        return cls(
            load_agent(stored["agent"], **stored["agent_options"]) if agent is None else as_agent(agent),
            **{name: stored[name] for name in ("seed", "level", "exploration", "variance", "sequence", "bounds")},
            rules=rules,
            monitors=[monitor for monitor in monitors if type(monitor) not in BUILT_IN.values()],
        )

    def settings(self) -> dict[str, object]:
        """For a report."""
        stored = self.to_json()
        options = {
            name: str(Decay(**value)) if isinstance(value, dict) and "power" in value else value
            for name, value in stored["agent_options"].items()
        }
        options = self.agent.own_options() | options
        shown = ("seed", "level", "exploration", "variance", "sequence", "bounds")
        return {"agent": self.agent.name, **options, **{name: stored[name] for name in shown}, **stored["rules"]}
