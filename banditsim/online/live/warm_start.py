"""An earlier log, taught to a live experiment's model before its first decision."""

from typing import Any

import numpy as np

from banditsim.data.features import Context, Floats
from banditsim.data.log import Log
from banditsim.data.logs.reading import read_log
from banditsim.data.schema import Schema
from banditsim.online.engine import log_kernels
from banditsim.online.engine.engine import Engine
from banditsim.online.live.decisions import add_labels, encoded


def read_warm_start(log: Any) -> Log:
    return read_log(log, need_propensity=False)


def _adopted(schema: Schema, table: Context) -> tuple[Schema, Floats]:
    schema, rows, new = encoded(schema, table, has_rows=False)
    add_labels(new)
    return schema, rows


def warm_start_from(engine: Engine, log: Log) -> None:
    schema, contexts = _adopted(engine.schema, log_kernels.context_of(log, "A warm start"))
    shape = {"schema": schema}
    described = None
    if not engine.actions and engine.candidate_schema is not None and log.candidates is not None:
        played = log.candidates.values[np.arange(len(log)), log.candidates.slot_of(log.action_index)]
        shape["candidate_schema"], described = _adopted(
            engine.candidate_schema, Context(log.candidates.features, played)
        )
    engine.reshape(**shape)
    log_kernels.warm_start(engine, log, contexts, described)
