"""A table with a policy's action added to each row."""

import numpy as np
import pyarrow as pa

from banditsim.data.arrow import from_numpy, from_values
from banditsim.data.context import as_context
from banditsim.data.features import UNSEEN
from banditsim.data.table import Table
from banditsim.policies.base import Policy


def with_actions(policy: Policy, table: Table) -> tuple[pa.Table, list[str]]:
    """The cells as they were and an `action` column, with whatever the user should be told."""
    policy = policy.narrowed(table.has)
    context = as_context(table, policy.features)
    actions = from_values(policy.actions).take(from_numpy(np.asarray(policy.action_index(context), np.int64)))
    warnings = [
        f"{count:,} of {len(context):,} rows have a category of {feature.name!r} that the policy has never seen. "
        "They count as none of the known ones."
        for feature, column in zip(policy.features, context.values.T, strict=True)
        if feature.categories is not None and (count := np.count_nonzero(column == UNSEEN))
    ]
    rows, spare = table.to_arrow(), "input:action"
    if "action" in rows.column_names:
        while spare in rows.column_names:
            spare = f"input:{spare}"
        rows = rows.rename_columns([spare if name == "action" else name for name in rows.column_names])
        warnings.append(f"{table.name} has an action column already. It is kept as {spare!r}.")
    return rows.append_column("action", actions), warnings
