"""Small ways to drive a live experiment in tests."""

import numpy as np

import banditsim as bs

TEXTBOOK = {"ridge": 1.0, "clipping": "none", "rescale": False, "half_life": None}
AGENTS = [bs.UCB, bs.Thompson, bs.EpsilonGreedy]


class Average(bs.RewardModel):
    def build(self):
        self.totals = np.ones((2, len(self.spec.actions)))

    def predict(self, context):
        counts, sums = self.totals
        return sums / counts, 1 / counts

    def update(self, context, action, reward):
        self.totals[:, action] += 1, reward

    def state(self):
        return {"totals": self.totals}

    def load_state(self, arrays):
        self.totals[:] = arrays["totals"]


def teach(experiment, action, reward, context=()):
    experiment.observe(experiment.decide(context, available=[action]).id, reward)


def context_at(step):
    return np.random.default_rng(step).normal(size=3)


def drive(experiment, steps, lag=0):
    """Contexts and rewards depend on the step and the action alone, and each reward comes `lag` decisions late."""
    made = []
    for step in steps:
        made.append(experiment.decide(context_at(step)))
        if step >= lag:
            late = step - lag
            action = experiment.engine.chunk.between(late, late + 1).decisions["action"][0]
            experiment.observe(late, float(context_at(late)[action % 3] + np.sin(late)))
    return [(decision.action, decision.propensity) for decision in made]


class Softmax(bs.Agent):
    def probabilities(self, means, widths, step):
        scores = (means - means.max()) / (widths.mean() + 1e-12)
        return np.exp(scores) / np.exp(scores).sum()


def timeless(log):
    """All of a log but its times, which no two experiments share."""
    return log.to_arrow().drop_columns("time")
