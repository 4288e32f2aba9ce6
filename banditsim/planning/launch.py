"""The settings that run a design, as code and as commands."""

import json
import shlex
from dataclasses import dataclass
from typing import Any

from banditsim.agents.loading import BUILT_IN
from banditsim.planning.designs import agent_of


@dataclass(frozen=True)
class Launch:
    """How to run a design. `horizon` is its most decisions, and `days` is when their last reward is in."""

    design: str
    actions: tuple[Any, ...]
    days: float
    horizon: int
    control: Any
    best: bool
    margin: float
    sticky: bool
    level: float

    @property
    def agent(self) -> str:
        return agent_of(self.design)

    @property
    def stops_early(self) -> bool:
        return self.design != "ab_fixed"

    @property
    def python(self) -> str:
        rule = [f"margin={self.margin!r}"] * bool(self.margin)
        rule += [f"control={_literal(self.control)}"] * (self.control is not None)
        rule += [f"horizon={self.horizon:_}"]
        rule += ["best=False"] * (not self.best)
        arguments = [f"bs.{BUILT_IN[self.agent].__name__}()", f"actions=[{', '.join(map(_literal, self.actions))}]"]
        arguments += [f"monitors=[bs.monitors.Winner({', '.join(rule)})]"] * self.stops_early
        arguments += ["sticky=True"] * self.sticky
        arguments += [f"level={self.level!r}"] * (self.level != 0.95)
        return "".join(["experiment = bs.Experiment(\n", *(f"    {argument},\n" for argument in arguments), ")"])

    @property
    def command(self) -> str:
        """The command that judges the experiment's log."""
        words = ["banditsim", "monitor" if self.stops_early else "evaluate", "LOG"]
        words += ["--control", str(self.control)] * (self.control is not None)
        if self.stops_early:
            words += ["--horizon", str(self.horizon)]
            words += ["--any-better"] * (not self.best)
            words += ["--margin", repr(self.margin)] * bool(self.margin)
        words += ["--level", repr(self.level)] * (self.level != 0.95)
        return shlex.join(words)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"agent": self.agent, "python": self.python, "command": self.command}


def _literal(label: Any) -> str:
    return json.dumps(label, ensure_ascii=False) if isinstance(label, str) else repr(label)
