"""A world whose candidates differ from one request to the next."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from banditsim.data.log import Log
from banditsim.errors import InputError, check_count
from banditsim.jit.draws import Draws, key_of
from banditsim.worlds.base import World
from banditsim.worlds.noise import Array, NoiseOption, as_noise
from banditsim.worlds.rows import Codes, RowFormat, Rows, check_outcomes

Offer = Mapping[Any, Any]
Request = tuple[Any, Offer, Mapping[Any, float]]

_REFERENCE_STEPS = 2**13


@dataclass(frozen=True, eq=False, repr=False)
class RequestRows(Rows):
    """Tables by slot, in the order of each request's candidates, beside the requests as they were given."""

    contexts: tuple[Any, ...] = ()
    offers: tuple[Offer, ...] = ()

    def slots_of(self, policy: Any) -> Codes:
        """The slot that a policy takes in each request."""
        if hasattr(policy, "predict"):
            chosen = policy.predict(self.context_table() or np.empty((len(self.offers), 0)), candidates=self.offers)
        elif callable(policy):
            chosen = list(map(policy, self.contexts, self.offers))
        else:
            raise InputError("A policy must have .predict, or be a function of (context, candidates) that gives an id.")
        slots = []
        for label, offer in zip(chosen, self.offers, strict=True):
            spellings = [str(each).strip() for each in offer]
            if str(label).strip() not in spellings:
                raise InputError(f"The policy chose {label!r:.80}, which is not among that request's candidates.")
            slots.append(spellings.index(str(label).strip()))
        return np.array(slots, np.int64)

    def context_table(self) -> dict[Any, list[Any]]:
        """A column for each name in the contexts."""
        names = dict.fromkeys(name for context in self.contexts for name in context)
        return {name: [context.get(name) for context in self.contexts] for name in names}


class FromRequests(World):
    """Your own world of items that come and go, such as news articles. There is no limit on items over time.

    `request(rng, step)` returns the context and the candidates, as dicts for `Experiment.decide`, and a dict of each
    candidate's mean reward. It must depend only on the numpy generator and the step, which counts from 0, because it is
    called more than once for a step and not in order. `noise` is a standard deviation, "bernoulli" or a `Noise`.
    `steps` is the number of requests, if they run out.

    A run's true values are those of its own requests. `optimal` and `true_value` speak of all `steps`, or else the
    first 8,192, drawn apart from any run. A policy has `.predict`, or is a function of (context, candidates).

    >>> def request(rng, step):
    ...     prices = {f"offer {step + number}": rng.uniform(1, 9) for number in range(3)}
    ...     candidates = {offer: {"price": price} for offer, price in prices.items()}
    ...     return {"hour": step % 24}, candidates, {offer: 1 / price for offer, price in prices.items()}
    >>> len(FromRequests(request, noise="bernoulli").log(100).actions)
    102
    """

    actions = ()
    features = ()

    def __init__(
        self,
        request: Callable[[np.random.Generator, int], Request],
        *,
        noise: NoiseOption = 1.0,
        steps: int | None = None,
        name: str = "requests",
    ) -> None:
        if not callable(request):
            raise InputError("request must be a function of (rng, step) that returns (context, candidates, means).")
        self._request = request
        self.name = name
        self.most_steps = None if steps is None else check_count("steps", steps)
        with self._naming_errors():
            self.noise = as_noise(noise, 1)
            first, again = (self.draw(Draws([0], 0, min(steps or 8, 8))) for _ in range(2))
            if repr((first.contexts, first.offers, first.means)) != repr((again.contexts, again.offers, again.means)):
                raise InputError("request gave two answers for one step. Take all randomness from rng; keep no state.")

    @functools.cached_property
    def _format(self) -> RowFormat:
        return RowFormat((), (), 0, self.bounds, has_units=False, has_availability=True, metric_names=())

    def _checked_request(self, key: int, step: int) -> tuple[Any, Offer, list[float]]:
        """The context, the candidates, and their means in that order."""
        answer = self._request(np.random.default_rng([key, step]), step)
        if not isinstance(answer, tuple | list) or len(answer) != 3:
            raise InputError(f"request must return (context, candidates, means), not {answer!r:.80} at step {step:,}.")
        context, offer, means = answer
        if not isinstance(context, Mapping | None):
            raise InputError(f"The context must be a dict or None, not {context!r:.80} at step {step:,}.")
        if not isinstance(offer, Mapping) or not offer:
            raise InputError(f"candidates must be a dict of ids and features, not {offer!r:.80} at step {step:,}.")
        if not isinstance(means, Mapping) or not means.keys() >= offer.keys():
            raise InputError(f"means must be a dict with each candidate's id, not {means!r:.80} at step {step:,}.")
        return context or {}, offer, [means[label] for label in offer]

    def rows(self, draws: Draws) -> RequestRows:
        """A slot that holds no candidate repeats the mean of the first."""
        steps = range(draws.start, draws.stop)
        drawn = [self._checked_request(key, step) for key in draws.keys for step in steps]
        contexts, offers, means = zip(*drawn, strict=True)
        counts = np.array([len(offer) for offer in offers])
        slots = int(counts.max())
        table = [row + row[:1] * (slots - len(row)) for row in means]
        return RequestRows(
            context=np.empty((len(drawn), 0)),
            means=check_outcomes("means", table, (len(drawn), slots), self.bounds),
            available=np.arange(slots) < counts[:, None],
            contexts=contexts,
            offers=offers,
        )

    def draw(self, draws: Draws) -> RequestRows:
        with self._naming_errors():
            return self.rows(draws)

    def rewards(self, rows: Rows, draws: Draws, columns: int = 1) -> Array:
        """The candidates of a request share their luck."""
        means = rows.means.reshape(-1, 1)
        shocks = np.repeat(self.noise.shocks(draws, 1), rows.means.shape[1], axis=0)
        with self._naming_errors():
            table = check_outcomes("rewards", self.noise.observed(means, shocks), means.shape, self.bounds)
        return table.reshape(rows.means.shape)

    @functools.cached_property
    def reference(self) -> RequestRows:
        return self.draw(Draws([key_of("reference")], 0, self.most_steps or _REFERENCE_STEPS))

    def true_value(self, policy: Any, delta: float = 0.0, shift: str = "joint") -> float:
        """A policy's mean reward."""
        if delta != 0:
            raise InputError("The worst case is known only in a world with a list of actions. Leave delta out.")
        rows = self.reference
        return float(rows.means[np.arange(len(rows.means)), rows.slots_of(policy)].mean())

    def log(self, rows: int, policy: Any = None, *, seed: int = 0, sticky: bool = False) -> Log:
        """A log of a fixed policy, by default one that takes any candidate with equal probability."""
        if sticky:
            raise InputError(f"sticky keeps a unit on its action, and {self.name} has no units.")
        if check_count("rows", rows) > (self.most_steps or rows):
            raise InputError(f"{self.name} has {self.most_steps:,} requests, so it cannot give {rows:,} rows.")
        draws = Draws([key_of("log", check_count("seed", seed, at_least=0))], 0, rows)
        drawn = self.draw(draws)
        counts = np.array([len(offer) for offer in drawn.offers])
        if policy is None:
            slots = (draws.uniform("action")[:, 0] * counts).astype(np.int64)
            probabilities = [np.full(count, 1 / count) for count in counts]
        else:
            slots = drawn.slots_of(policy)
            probabilities = [1.0 * (np.arange(count) == slot) for count, slot in zip(counts, slots, strict=True)]
        return Log(
            context=drawn.context_table() or None,
            candidates=drawn.offers,
            action=[list(offer)[slot] for offer, slot in zip(drawn.offers, slots, strict=True)],
            reward=self.rewards(drawn, draws)[np.arange(rows), slots],
            propensity=[row[slot] for row, slot in zip(probabilities, slots, strict=True)],
            probabilities=probabilities,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}; noise: {self.noise.describe()})"
