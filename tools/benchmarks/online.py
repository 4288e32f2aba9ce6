"""The time of one step, beside Vowpal Wabbit's predict and learn. Our settings are the defaults.

Vowpal Wabbit gets its lines of text ready made, and is not charged for drawing contexts or actions. `simulate` is timed
whole: world, clipping, intervals and log.
"""

import numba
import numpy as np
from benchmarks.timing import timed

import banditsim as bs

AGENTS = {"UCB": bs.UCB, "Thompson": bs.Thompson, "epsilon-greedy": bs.EpsilonGreedy}
VW, DECISIONS = "Vowpal Wabbit", 20_000
EVENTS = {"delay": 50, "batch": 100, "stop_below": -1.0, "stop_above": 9.0}


class Softmax(bs.Agent):
    @staticmethod
    def probabilities(means, widths, step):
        odds = np.exp(means - means.max())
        return odds / odds.sum()


class CompiledSoftmax(bs.Agent):
    probabilities = staticmethod(numba.njit(Softmax.probabilities))


def vowpal_step(log):
    import vowpalwabbit

    plain = ["| " + " ".join(f"x{j}:{cell:.4f}" for j, cell in enumerate(row)) for row in log.context.values]
    labels = zip(log.action_index, log.reward, log.propensity, plain, strict=True)
    labelled = [f"{action + 1}:{-reward:.4f}:{chance:.4f} {line}" for action, reward, chance, line in labels]

    def work():
        workspace = vowpalwabbit.Workspace(f"--cb_explore {len(log.actions)} --epsilon 0.1 --quiet")
        for line, answer in zip(plain, labelled, strict=True):
            workspace.predict(line)
            workspace.learn(answer)

    return timed(work, 5)[0] / len(log)


def simulated_step(world, agent, steps, **options):
    bs.simulate(world, agent, steps=100, **options)
    return timed(lambda: bs.simulate(world, agent, steps=steps, **options).dream, 5)[0] / steps


def live_step(agent, log, contexts):
    rewards = log.full_rewards.tolist()

    def work():
        experiment = bs.Experiment(agent, actions=len(log.actions))
        for context, paid in zip(contexts, rewards, strict=True):
            decision = experiment.decide(context)
            experiment.observe(decision.id, paid[decision.action])

    return timed(work, 5)[0] / len(log)


def batches(log):
    from contextualbandits.online import LinUCB

    pieces = [(log.context.values[at : at + 100], log.full_rewards[at : at + 100]) for at in range(0, len(log), 100)]
    rows = np.arange(100)

    def ours():
        experiment = bs.Experiment(bs.UCB(), actions=len(log.actions))
        for contexts, rewards in pieces:
            decisions = experiment.decide_batch(contexts)
            experiment.observe_batch(decisions.id, rewards[rows, decisions.action])

    def theirs():
        model = LinUCB(len(log.actions), njobs=1, random_state=1)
        for contexts, rewards in pieces:
            actions = model.predict(contexts)
            model.partial_fit(contexts, actions, (rewards[rows, actions] > 0).astype(float))

    return timed(theirs, 3)[0] / len(log), timed(ours, 5)[0] / len(log)


def rows():
    for actions, features, steps, targets in ((2, 3, 1_000_000, (100, 100, 100)), (10, 20, 200_000, (15, 5, 15))):
        world, shape = bs.worlds.Linear(actions=actions, features=features), f"K={actions}, d={features}"
        log = world.log(DECISIONS)
        peer = vowpal_step(log)
        for (name, agent), target in zip(AGENTS.items(), targets, strict=True):
            plain = simulated_step(world, agent(), steps)
            yield f"simulate, {shape}, {name}", VW, peer, plain, target
            busy = simulated_step(world, agent(), steps, **EVENTS)
            yield "... with delays, batches and monitors", "the plain run", plain, busy, 1 / 5
        for name, agent in AGENTS.items():
            yield f"Experiment, {shape}, {name}", VW, peer, live_step(agent(), log, list(log.context.values)), 2
        named = [dict(zip(log.context.names, row, strict=True)) for row in log.context.values.tolist()]
        yield f"Experiment, {shape}, UCB, dict contexts", VW, peer, live_step(bs.UCB(), log, named), None
        yield f"Experiment, {shape}, batches of 100", "contextualbandits", *batches(log), 5
        yield f"simulate, {shape}, a Python agent", VW, peer, simulated_step(world, Softmax(), DECISIONS), None
        yield f"simulate, {shape}, a compiled agent", VW, peer, simulated_step(world, CompiledSoftmax(), steps), None
    others = {
        "cosine, UCB": (bs.worlds.Cosine(), bs.UCB(), 1_000_000),
        "cosine, UCB, only 2,000 steps": (bs.worlds.Cosine(), bs.UCB(), 2_000),
        "K=10, d=20, Thompson, all actions alike": (bs.worlds.Clicks([0.3] * 10, features=20), bs.Thompson(), 50_000),
        "K=50, d=20, UCB": (bs.worlds.Linear(actions=50, features=20), bs.UCB(), 50_000),
    }
    for name, (world, agent, steps) in others.items():
        yield f"simulate, {name}", VW, vowpal_step(world.log(DECISIONS)), simulated_step(world, agent, steps), None
