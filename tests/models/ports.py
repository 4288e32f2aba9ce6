"""Driving a reward model with no engine around it."""

import numpy as np

from banditsim.data.context import as_context
from banditsim.data.encoding import columns_with_missing
from banditsim.jit.calls import run_hook
from banditsim.models.registry import new_model


def model_for(name, context, actions=0, candidates=None, **options):
    """`context` and `candidates` are example rows, from which the features are taken."""
    context = as_context(context)
    if candidates is not None:
        candidates = as_context(candidates)
        options |= {
            "candidate_features": candidates.features,
            "candidate_has_missing": columns_with_missing(candidates),
        }
    return new_model(
        name,
        actions=tuple(range(actions)),
        features=context.features,
        has_missing=columns_with_missing(context),
        **options,
    )


def offer(model, items, candidates):
    if len(items) != len(model.port.items):
        model.use_slots(len(items))
    model.port.items[:] = items
    model.port.candidates[:] = candidates


def predict(model, row, items=None, candidates=()):
    if items is not None:
        offer(model, items, candidates)
    model.port.context[0] = row
    run_hook(model.port.predict)
    model.spec.fault.check()
    return np.array([model.port.means, model.port.leverages])


def learn(model, slot, reward, predicted=False):
    """The request that is on the port."""
    model.port.action = slot
    model.port.reward = reward
    model.port.predicted = predicted
    run_hook(model.port.update)
    model.spec.fault.check()


def teach(model, rows, actions, rewards, candidates=None):
    """With `candidates`, which has the features of each row's item, `actions` are items."""
    for place, (row, action, reward) in enumerate(zip(rows, actions, rewards, strict=True)):
        model.port.context[0] = row
        if candidates is not None:
            offer(model, [action], candidates[place])
        learn(model, action if candidates is None else 0, reward)
    return model
