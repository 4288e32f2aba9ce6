"""Driving a reward model with no engine around it."""

import numpy as np

from banditsim.data.context import as_context
from banditsim.data.encoding import columns_with_missing
from banditsim.jit.calls import run_hook
from banditsim.models.registry import new_model


def model_for(name, context, actions, **options):
    context = as_context(context)
    return new_model(
        name,
        actions=tuple(range(actions)),
        features=context.features,
        has_missing=columns_with_missing(context),
        **options,
    )


def predict(model, row):
    model.port.context[0] = row
    run_hook(model.port.predict)
    return np.array([model.port.means, model.port.leverages])


def teach(model, rows, actions, rewards):
    port = model.port
    for row, action, reward in zip(rows, actions, rewards, strict=True):
        port.context[0], port.action, port.reward, port.predicted = row, action, reward, 0
        run_hook(port.update)
        model.spec.fault.check()
    return model
