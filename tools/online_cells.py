"""Settings for the online calibration, drawn at random. Cell i depends on the seed and i alone."""

import functools
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import ndtri

import banditsim as bs
from banditsim import worlds
from banditsim.agents.loading import load_agent
from banditsim.worlds.noise import as_noise

OPENML = {"credit-g": 31, "banknote": 1462, "electricity": 151, "pc1": 1068, "cmc": 23, "anneal": 2}
TABLES = (*OPENML, "ImageSegments", "Phishing", "Bananas")
FACTORS = ("family", "effects", "agent", "model", "timing", "window", "change", "users", "offers", "start")
HEAVY_FAMILIES = ("revenue", "pareto", "student", "losses", "shapes")
STEP_BUDGET = 60_000  # of the smallest model, so that every cell can afford hundreds of runs


@functools.cache
def data_set(name):
    """River's sets need nothing. OpenML's are read from openml/ID/dataset.arff under BANDITSIM_TEST_DATA, if set."""
    source = f"river:{name}"
    if name in OPENML:
        folder = os.environ.get("BANDITSIM_TEST_DATA")
        source = Path(folder, "openml", str(OPENML[name]), "dataset.arff") if folder else f"openml:{OPENML[name]}"
    return worlds.Classification.read(source)


class Formula(worlds.Linear):
    """Means of `base` times a factor near 1. The first feature moves all actions alike, and `effects` sets the rest."""

    reference_rows = 2**15
    probes_per_step = 2

    def __init__(self, effects, *, actions, features, base, size, noise, seed):
        super().__init__(actions=actions, features=features, seed=seed)
        self.noise = as_noise(noise, actions)
        self.name = effects
        self.base = base
        self.size = size
        if effects in ("equal", "constant"):
            self.coefficients[:, 1:] = 0
            self.coefficients[:, 0] = (effects == "constant") * np.random.default_rng(seed).normal(size=actions)

    def rows(self, draws):
        context, signal = super().rows(draws)
        if self.name == "nonlinear":
            signal = 2 * np.abs(signal) - 1.5 + np.sign(context[:, -1:]) * signal
        signal *= self.size
        signal += 1 + 0.4 * context[:, :1]
        return worlds.Rows(context, self.base * np.clip(signal, 0.05, 2.5, out=signal))


@dataclass
class Cell:
    name: str
    factors: dict  # the kind of each setting, by which cells are grouped
    words: str
    world: worlds.World
    agent: str
    model: str
    steps: int
    options: dict
    stop: str  # the monitor that is meant to fire, in the runs that measure coverage at a stop
    on_time: float  # the share of the value that arrives within the window, which is what the figures then speak of

    @property
    def is_heavy_tailed(self):
        return self.factors["family"] in HEAVY_FAMILIES

    def new_agent(self):
        return load_agent(self.agent, **({"model": "flexible"} if self.model == "flexible" else {}))


class Dice:
    def __init__(self, seed, index):
        self.rng = np.random.default_rng([seed, index])
        self.factors = {}
        self.words = []

    def pick(self, factor, weights):
        shares = np.array(list(weights.values()), float)
        self.factors[factor] = list(weights)[self.rng.choice(len(shares), p=shares / shares.sum())]
        return self.factors[factor]

    def between(self, low, high):
        """Even on a logarithmic scale, to two significant digits."""
        return float(f"{math.exp(self.rng.uniform(math.log(low), math.log(high))):.2g}")

    def whole(self, low, high):
        return round(self.between(low, high))


def _shapes(dice, actions):
    """Each action has its own price, or its own spread of log-normal rewards, whatever its mean."""
    if dice.rng.random() < 0.5:
        sigma = dice.rng.uniform(0.2, 1.5, actions).round(1)
        dice.words.append(f"log-normal sigmas {sigma.min():g} to {sigma.max():g}")
        return worlds.Quantile(lambda means, u: means * np.exp(sigma * ndtri(u) - sigma**2 / 2), bounds=(0, math.inf))
    price = np.exp(dice.rng.uniform(math.log(10), math.log(200), actions)).round()
    dice.words.append(f"prices {price.min():g} to {price.max():g}")
    return worlds.Quantile(lambda means, u: np.maximum(price, means) * (u > 1 - means / price), bounds=(0, math.inf))


def _rewards(dice, actions):
    """The mean reward and its noise."""
    weights = {"clicks": 7, "normal": 3, "revenue": 2, "pareto": 1, "student": 1, "losses": 1, "shapes": 3}
    family = dice.pick("family", weights)
    if family == "clicks":
        return dice.between(0.005, 0.2), "bernoulli"
    if family == "normal":
        return 1.0, dice.between(0.5, 3)
    if family == "student":
        return 1.0, worlds.Student(dice.between(2.2, 6), scale=dice.between(0.5, 2))
    if family == "shapes":
        return 1.0, _shapes(dice, actions)
    losses = family == "losses"
    mean = 50 * dice.between(0.01, 0.4) * (-1) ** losses
    if family == "pareto" or (losses and dice.rng.random() < 0.5):
        return mean, worlds.Pareto(dice.between(1.5, 4), losses=losses)
    return mean, worlds.LogNormal(dice.between(0.5, 2), losses=losses)


def _population(dice, are_alike):
    weights = {"equal": 2, "constant": 4, "linear": 4, "nonlinear": 3, "table": 3, "catalogue": 1}
    effects = dice.pick("effects", {"equal": 1} if are_alike else weights)
    seed = int(dice.rng.integers(2**31))
    if effects == "table":
        name = TABLES[dice.rng.integers(len(TABLES))]
        dice.factors["family"] = "labels"
        dice.words.append(name)
        return data_set(name)
    if effects == "catalogue":
        items = dice.whole(10, 50)
        offered = dice.whole(2, items / 2)
        family = dice.pick("family", {"clicks": 1, "normal": 1})
        dice.words.append(f"catalogue of {family}, {offered} of {items} on offer")
        noise = "bernoulli" if family == "clicks" else 1.0
        return worlds.Catalogue(items=items, on_offer=offered, features=3, item_features=3, noise=noise, seed=seed)
    # With two actions, a false winner has only one comparison to pass.
    actions = 2 if dice.rng.random() < (0.7 if are_alike else 0.3) else dice.whole(3, 6 if are_alike else 20)
    features = dice.whole(1, 6)
    size = dice.between(0.05, 0.5)
    base, noise = _rewards(dice, actions)
    world = Formula(effects, actions=actions, features=features, base=base, size=size, noise=noise, seed=seed)
    by = "" if effects == "equal" else f" by {size:g}"
    described = "" if dice.factors["family"] == "shapes" else f", noise {world.noise.describe()}"
    dice.words.append(f"{actions} {effects}{by}, d={features}, mean {base:g}{described}")
    return world


def _users(dice, world, steps):
    users = dice.pick("users", {"none": 12, "pool": 2, "sessions": 2, "sticky": 4})
    if users == "none":
        return world
    visits, spread = dice.between(2, 20), dice.between(0.3, 1.3)
    fixed = users == "pool" or (users == "sticky" and dice.rng.random() < 0.5)
    pool = max(round(steps / visits), 1) if fixed else dice.whole(1, max(steps / visits / 5, 1))
    dice.words.append(
        f"{users}: {pool} users {'in all' if fixed else 'at a time'}, {visits:g} visits, spread {spread:g}"
    )
    return worlds.Returning(world, users=pool, visits=None if fixed else visits, spread=spread)


def _offers(dice, world):
    if world.has_availability:
        dice.factors["offers"] = "catalogue"
        return world
    offers = dice.pick("offers", {"all": 8, "random": 1, "by context": 1})
    if offers == "all":
        return world
    dice.words.append(f"offers {offers}")
    chances = dice.rng.uniform(0.3, 1, len(world.actions)).round(2)
    if offers == "random":
        return worlds.Restricted(world, chances.tolist())
    middle, barred = np.nanmedian(world.reference.context[:, 0]), chances < np.median(chances)
    return worlds.Restricted(world, lambda rows: ~((rows[:, :1] > middle) & barred))


def _change(dice, world, steps):
    change = dice.pick("change", {"none": 7, "trend": 1.5, "weekly": 1.5})
    if change == "none":
        return world
    room = 1 / world.reference.means.max() if world.bounds == (0, 1) else math.inf
    factor = dice.between(0.4, 3) if change == "trend" else dice.between(0.6, 1.5)
    factor = factor if factor <= min(room, 2 if world.bounds == (0, 1) else math.inf) else 1 / factor
    if factor > 1 and world.bounds == (0, 1) and dice.factors["users"] != "none":
        factor = 1 / factor  # some users' rates are near 1 already
    if change == "trend":
        dice.words.append(f"trend to {factor:.2g}")
        return worlds.Trend(world, factor, over=steps)
    per_day = max(round(steps / dice.between(7, 56)), 1)
    dice.words.append(f"weekends {factor:.2g} at {per_day} a day")
    return worlds.Weekly(world, weekend=factor, per_day=per_day)


def _losing_zeros(every):
    """Delays by which the first action never reports one of its zeros in so many."""

    def delays(rewards):
        is_lost = (rewards == 0) & (np.arange(len(rewards)) % every == 0)[:, None] & (np.arange(rewards.shape[1]) == 0)
        return np.where(is_lost, math.inf, 1.0)

    return bs.Delay(delays, "fixed")


def _lost_rewards(dice, world, steps, are_alike):
    """No figure can mend a loss that depends on the reward, so that is drawn only where verdicts are judged."""
    dice.factors["window"] = "discard"
    window = dice.whole(steps / 500, steps / 20) + 2
    if are_alike and dice.factors["family"] in ("clicks", "revenue"):
        every = dice.whole(3, 30)
        dice.words.append(f"one action loses a zero in {every}")
        return {"delay": _losing_zeros(every), "window": window}
    lost = dice.between(0.01, 0.3)
    dice.words.append(f"{lost:.0%} of rewards are lost")
    return {"delay": bs.Delay(1, "fixed", lost=lost), "window": window}


def _timing(dice, world, steps, are_alike):
    """The options of the clock, and the share of the value that arrives within the window."""
    timing = dice.pick("timing", {"prompt": 8, "delay": 3, "batch": 3, "both": 2, "by outcome": 2, "lost": 3})
    if timing == "lost":
        return _lost_rewards(dice, world, steps, are_alike), 1.0
    options, on_time, dice.factors["window"] = {}, 1.0, "none"
    mean, counts = dice.whole(steps / 500, steps / 4), world.bounds is not None and world.bounds[0] == 0
    if timing in ("batch", "both"):
        options["batch"] = dice.whole(max(steps / 200, 2), steps / 5)
    if timing == "by outcome":
        options["delay"] = bs.Delay(mean, "fixed", success_mean=mean / 20)
        if counts and dice.pick("window", {"none": 1, "silence is 0": 1}) != "none":
            options |= {"window": mean / 2, "default_reward": 0.0}
    elif timing in ("delay", "both"):
        window = dice.pick("window", {"none": 6, "discard": 2, "late is 0": 2 * counts})
        if window == "none":
            fixed = dice.rng.random() < 0.5
            options["delay"] = bs.Delay(mean, "fixed") if fixed else bs.Delay(mean / 4)
        else:
            span = dice.between(1, 3)
            options |= {"delay": bs.Delay(mean / span), "window": mean}
            if window == "late is 0":
                options["default_reward"], on_time = 0.0, 1 - math.exp(-span)
    if "delay" in options:
        delay = options["delay"]
        dice.words.append(f"{delay.kind} delay {delay.mean:.0f}" + " or less on success" * (timing == "by outcome"))
    if "window" in options:
        dice.words.append(f"window {options['window']:g} ({dice.factors['window']})")
    if "batch" in options:
        dice.words.append(f"batch {options['batch']}")
    return options, on_time


def _warm_start(dice, world):
    """A log from a time when the actions had each other's rewards, and all of them fewer."""
    if dice.pick("start", {"cold": 4, "warm": world.action_features is None}) == "cold":
        return {}
    rows = dice.whole(500, 5_000)
    dice.words.append(f"a stale warm start of {rows:,} rows")
    return {"warm_start": worlds.Scaled(worlds.Rotated(world), 0.7).log(rows)}


def _steps(dice, world, model):
    size = len(world.actions) * (len(world.features) + 3) / 10
    cost = 100 if model == "flexible" else 4 + size if model == "candidates" else 1 + size
    most = min(max(STEP_BUDGET / cost, 600), 20_000)
    return dice.whole(min(1_000, most / 1.2), most)


def draw_cell(seed, index, *, are_alike=False):
    """With `are_alike`, every action has the same mean in every context, as in an A/A test."""
    dice = Dice(seed, 2 * index + are_alike)
    world = _population(dice, are_alike)
    agent = dice.pick("agent", {"ucb": 3, "ts": 3, "eg": 2, "ab": 1 + 4 * are_alike, "toptwo": 1 + are_alike})
    may_be_flexible = agent in ("ucb", "ts", "eg") and len(world.actions) <= 10 and not are_alike
    models = {"ridge": 93, "flexible": 7 * may_be_flexible} if world.action_features is None else {"candidates": 1}
    model = dice.pick("model", models)
    if model == "candidates" and agent == "toptwo":
        agent = dice.factors["agent"] = "ts"
    steps = _steps(dice, world, model)
    start = _warm_start(dice, world)
    world = _change(dice, _offers(dice, _users(dice, world, steps)), steps)
    options, on_time = _timing(dice, world, steps, are_alike)
    options |= start | {"seed": seed * 10_000 + index, "sticky": dice.factors["users"] == "sticky"}
    stop = ("success", "futility", "precision")[dice.rng.integers(3)]
    words = "; ".join([f"{agent}{'' if model == 'ridge' else f' ({model})'}, {steps:,} steps", *dice.words])
    return Cell(str(index), dice.factors, words, world, agent, model, steps, options, stop, on_time)
