"""Agents that keep their own state and model, river's bandit policies among them."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from banditsim.agents.base import Agent, AgentLink, AgentOptions
from banditsim.errors import InputError, check_count
from banditsim.jit.calls import python_hook


def _named(link: AgentLink) -> dict[str, Any]:
    features, row = link.row()
    return {
        feature.name: cell if feature.categories is None else feature.categories[int(cell)]
        for feature, cell in zip(features, row.tolist(), strict=True)
        if cell == cell and (feature.categories is None or cell >= 0)
    }


class LearningAgent(Agent):
    """Subclass this and write `choose` and `learn`; for checkpoints, `state` and `load_state` too.

    A context is a dict from names to numbers and categories, without its missing cells. The agent gets clipping, the
    log, intervals and monitors like any other. Those value the greedy policy of `model`, which runs beside it.

    >>> class FollowTheLast(LearningAgent):
    ...     last = None
    ...
    ...     def choose(self, context, available):
    ...         return {self.last if self.last in available else available[0]: 1.0}
    ...
    ...     def learn(self, context, action, reward, propensity):
    ...         self.last = action if reward > 0 else self.last
    """

    has_state = needs_actions = True

    def choose(self, context: dict[str, Any], available: Sequence[Any]) -> Mapping[Any, float] | ArrayLike:
        """Probabilities, not a draw: a dict from actions, or one for each available action."""
        raise InputError(f"{self.name} must implement choose(context, available).")

    def learn(self, context: dict[str, Any], action: Any, reward: float, propensity: float) -> None:
        """Called with each reward as it arrives, those of the warm-up too. `propensity` is that after clipping."""

    def state(self) -> Mapping[str, ArrayLike]:
        raise InputError(f"{self.name} cannot be saved: give it state() and load_state(arrays).")

    def attach(self, link: AgentLink) -> None:
        scores, places = link.scores, {action: place for place, action in enumerate(link.actions)}

        def rule() -> None:
            offered = np.flatnonzero(scores.means > -np.inf)
            items = scores.items[offered]
            answer = self.choose(_named(link), [link.actions[at] for at in items])
            table = np.zeros(len(places))
            try:
                if isinstance(answer, Mapping):
                    table[[places[action] for action in answer]] = list(answer.values())
                else:
                    table[items] = np.reshape(answer, len(offered))
            except (KeyError, TypeError, ValueError, OverflowError):
                raise self.invalid_answer(f", not {answer!r}") from None
            by_slot = np.zeros(len(scores.means))
            by_slot[offered] = table[items]
            if not (abs(table.sum() - 1) < 1e-6 and (table >= 0).all()):
                raise self.invalid_answer(f", not {answer!r}")
            if not by_slot.any():  # it wants only actions that are not on offer
                by_slot[offered] = 1.0
            self._take(scores, by_slot / by_slot.sum())

        def learn() -> None:
            self.learn(_named(link), link.actions[scores.action], scores.reward, scores.propensity)

        link.rule, link.learn = python_hook(rule, link.fault), python_hook(learn, link.fault)

    def invalid_answer(self, detail: str = "") -> InputError:
        return InputError(f"{self.name}.choose must return probabilities of the actions, summing to 1{detail}.")


class RiverBandit(LearningAgent):
    """A policy from `river.bandit` as an agent.

    river's policies draw an arm and give no probability. So the policy is asked `pulls` times, and the action is drawn
    from the shares of its answers, after clipping. The logged propensity is exactly the one that was drawn from.

    >>> from river import bandit
    >>> RiverBandit(bandit.UCB(delta=1)).name
    'river UCB'
    """

    saves_quickly = False

    def __init__(self, policy: Any, *, pulls: int = 8, **options: Unpack[AgentOptions]) -> None:
        super().__init__(**options)
        if not (callable(getattr(policy, "pull", None)) and callable(getattr(policy, "update", None))):
            raise InputError(f"RiverBandit needs a policy from river.bandit, with pull and update, not {policy!r}.")
        from river.bandit.base import ContextualPolicy

        self.policy, self.pulls = copy.deepcopy(policy), check_count("pulls", pulls)
        self._contextual = isinstance(policy, ContextualPolicy)
        self._learnt: list[tuple[Any, ...]] = []  # from which a checkpoint rebuilds the policy

    @property
    def name(self) -> str:
        return f"river {type(self.policy).__name__}"

    def _context(self, context: dict[str, Any]) -> tuple[dict[str, float], ...]:
        cells = ((f"{name}={cell}", 1.0) if isinstance(cell, str) else (name, cell) for name, cell in context.items())
        return (dict(cells),) if self._contextual else ()

    def choose(self, context: dict[str, Any], available: Sequence[Any]) -> Mapping[Any, float]:
        given = self._context(context)
        answers = [self.policy.pull(list(available), *given) for _ in range(self.pulls)]
        return {action: answers.count(action) / self.pulls for action in answers}

    def learn(self, context: dict[str, Any], action: Any, reward: float, propensity: float) -> None:
        self.policy.update(*(update := (action, *self._context(context), reward)))
        self._learnt.append(update)

    def state(self) -> Mapping[str, ArrayLike]:
        return {"learnt": np.frombuffer(json.dumps(self._learnt).encode(), np.uint8)}

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._learnt = json.loads(arrays["learnt"].tobytes())
        for update in self._learnt:
            self.policy.update(*update)

    def own_options(self) -> dict[str, Any]:
        return {"pulls": self.pulls}
