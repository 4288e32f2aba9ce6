"""A table with a policy's action added to each row."""

import numpy as np
import pyarrow as pa

from banditsim.data.checks import Location
from banditsim.data.context import as_context
from banditsim.data.logs.building import offered
from banditsim.data.logs.metadata import AVAILABLE
from banditsim.data.tables.arrow import from_values
from banditsim.data.tables.table import Table
from banditsim.policies.base import Policy, unseen_categories


def with_actions(policy: Policy, table: Table) -> tuple[pa.Table, list[str]]:
    """The cells as they were and an `action` column, with whatever the user should be told.

    A column such as `available:call` says in which rows that action is on offer.
    """
    policy = policy.narrowed(table.has)
    context = as_context(table, policy.features)
    columns = {str(action): name for action in policy.actions if (name := f"{AVAILABLE}{action}") in table.names}
    offers = (offered(table, policy.actions, columns, default=True),) if columns else ()
    actions = from_values(policy.actions).take(pa.array(np.asarray(policy.action_index(context, *offers), np.int64)))
    warnings = [*policy.warnings, *unseen_categories(context)]
    if context.features and (blank := np.flatnonzero(np.isnan(context.values).all(axis=1))).size:
        warnings.append(
            f"Every column that the policy uses is missing in {Location(table.name).rows(blank)} of {table.name}."
        )
    rows, spare = table.to_arrow(), "input:action"
    if "action" in rows.column_names:
        while spare in rows.column_names:
            spare = f"input:{spare}"
        rows = rows.rename_columns([spare if name == "action" else name for name in rows.column_names])
        warnings.append(f"{table.name} has an action column already. It is kept as {spare!r}.")
    return rows.append_column("action", actions), warnings
