"""Agents that keep their own state and model, river's bandit policies among them."""

import copy
import json
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from banditsim.agents.base import Agent, AgentLink, AgentOptions
from banditsim.errors import InputError, check_count
from banditsim.jit.calls import python_hook

_LARGEST_EXPONENT = math.log(sys.float_info.max)


def _context_in_hand(link: AgentLink) -> dict[str, Any]:
    """By name, without its missing cells and unknown categories."""
    features, row = link.row()
    context = {}
    for feature, cell in zip(features, row.tolist(), strict=True):
        if feature.categories is None and not math.isnan(cell):
            context[feature.name] = cell
        elif feature.categories is not None and cell >= 0:
            context[feature.name] = feature.categories[int(cell)]
    return context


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

    has_state = True
    needs_actions = True

    def choose(self, context: dict[str, Any], available: Sequence[Any]) -> Mapping[Any, float] | ArrayLike:
        """Probabilities, not a draw: a dict from actions, or one for each available action."""
        raise InputError(f"{self.name} must implement choose(context, available).")

    def learn(self, context: dict[str, Any], action: Any, reward: float, propensity: float) -> None:
        """Called with each reward as it arrives, those of the warm-up too. `propensity` is that after clipping."""

    def state(self) -> Mapping[str, ArrayLike]:
        raise InputError(f"{self.name} cannot be saved: give it state() and load_state(arrays).")

    def attach(self, link: AgentLink) -> None:
        scores = link.scores
        places = {action: place for place, action in enumerate(link.actions)}

        def rule() -> None:
            offered = np.flatnonzero(scores.means > -np.inf)
            items = scores.items[offered]
            answer = self.choose(_context_in_hand(link), [link.actions[at] for at in items])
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
            self.learn(_context_in_hand(link), link.actions[scores.action], scores.reward, scores.propensity)

        link.rule = python_hook(rule, link.fault)
        link.learn = python_hook(learn, link.fault)

    def invalid_answer(self, detail: str = "") -> InputError:
        return InputError(f"{self.name}.choose must return probabilities of the actions, summing to 1{detail}.")


def _as_bytes(value: Any) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


class RiverBandit(LearningAgent):
    """A policy from `river.bandit` as an agent.

    river's policies draw an arm and give no probability. So the policy is asked `pulls` times, and the action is drawn
    from the shares of its answers, after clipping. The logged propensity is exactly the one that was drawn from.
    `Exp3` does know its probabilities, so those are used, and it weighs each reward by the logged propensity.

    >>> from river import bandit
    >>> RiverBandit(bandit.UCB(delta=1)).name
    'river UCB'
    """

    saves_quickly = False

    def __init__(self, policy: Any, *, pulls: int = 8, **options: Unpack[AgentOptions]) -> None:
        super().__init__(**options)
        if not (callable(getattr(policy, "pull", None)) and callable(getattr(policy, "update", None))):
            raise InputError(f"RiverBandit needs a policy from river.bandit, with pull and update, not {policy!r}.")
        from river import bandit

        self.policy = copy.deepcopy(policy)
        self.pulls = check_count("pulls", pulls)
        self._is_contextual = isinstance(policy, bandit.base.ContextualPolicy)
        self._is_exp3 = isinstance(policy, bandit.Exp3)
        self._learnt: list[Sequence[Any]] = []  # the arguments of each update, from which a checkpoint rebuilds it

    @property
    def name(self) -> str:
        return f"river {type(self.policy).__name__}"

    def attach(self, link: AgentLink) -> None:
        super().attach(link)
        if self._is_exp3:  # its rate of learning depends on how many actions it knows
            for action in link.actions:
                self.policy._weights.setdefault(action, 1.0)

    def _context_arguments(self, context: dict[str, Any]) -> list[dict[str, float]]:
        """A contextual policy takes numbers, so each category becomes an indicator. The others take no context."""
        if not self._is_contextual:
            return []
        numbers = {}
        for name, cell in context.items():
            if isinstance(cell, str):
                numbers[f"{name}={cell}"] = 1.0
            else:
                numbers[name] = cell
        return [numbers]

    def choose(self, context: dict[str, Any], available: Sequence[Any]) -> Mapping[Any, float]:
        if self._is_exp3:
            self.policy._probabilities = {}  # a pull fills them in, unless it is one of the burn-in
            answer = self.policy.pull(list(available))
            return self.policy._probabilities or {answer: 1.0}
        arguments = self._context_arguments(context)
        answers = [self.policy.pull(list(available), *arguments) for _ in range(self.pulls)]
        return {action: answers.count(action) / self.pulls for action in answers}

    def learn(self, context: dict[str, Any], action: Any, reward: float, propensity: float) -> None:
        arguments = (action, *self._context_arguments(context), reward)
        if self._is_exp3:
            self._update_exp3(action, reward, propensity)
        else:
            self.policy.update(*arguments)
        self._learnt.append(arguments)

    def _update_exp3(self, action: Any, reward: float, propensity: float) -> None:
        """river divides by the probability at the latest pull, which a warm-up, clipping or a delay makes wrong."""
        weights = self.policy._weights
        if self.policy.gamma * reward / propensity / len(weights) > _LARGEST_EXPONENT:
            raise InputError(f"Exp3 is made for rewards between 0 and 1, and {reward:g} is too large for it.")
        self.policy._probabilities = {action: propensity}
        self.policy.update(action, reward)
        largest = max(weights.values())
        for other, weight in weights.items():  # only their ratios count, and a long run would overflow them
            weights[other] = max(weight / largest, sys.float_info.min) if largest else 1.0

    def state(self) -> Mapping[str, ArrayLike]:
        arrays = {"learnt": _as_bytes(self._learnt)}
        if self._is_exp3:
            arrays["weights"] = _as_bytes(list(self.policy._weights.items()))
        return arrays

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._learnt = json.loads(arrays["learnt"].tobytes())
        if self._is_exp3:
            self.policy._weights.update(json.loads(arrays["weights"].tobytes()))
            self.policy._counts.update(action for action, _ in self._learnt)
        else:
            for arguments in self._learnt:
                self.policy.update(*arguments)

    def own_options(self) -> dict[str, Any]:
        return {"pulls": self.pulls}
