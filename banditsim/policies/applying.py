"""A table with a policy's action added to each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from banditsim.data.candidates import Candidates
from banditsim.data.checks import Location
from banditsim.data.context import as_context
from banditsim.data.features import Context
from banditsim.data.labels import match_labels
from banditsim.data.logs.building import offered
from banditsim.data.logs.candidate_columns import CandidateColumns, CandidateReader
from banditsim.data.logs.metadata import AVAILABLE, count_slots, read_metadata
from banditsim.data.tables.arrow import from_values
from banditsim.data.tables.table import Table
from banditsim.errors import listing
from banditsim.policies.base import Policy, unseen_categories


def _candidates_in(table: Table) -> tuple[Candidates, Sequence[Any]] | None:
    """Each row's candidates and the ids of their items, if the table has any."""
    if table.source.candidates is not None:
        return table.source.candidates.take(table.source_rows), table.source.actions or ()
    if not count_slots(table.names):
        return None
    reader = CandidateReader()
    own = read_metadata(table.source.metadata, table.name)
    columns = CandidateColumns.among(table.names, None if own is None else own.candidate_features)
    return reader.read(table, columns), reader.items.labels


def _chosen(policy: Policy, table: Table, context: Context) -> tuple[pa.Array, list[str]]:
    """Each row's action, and any warnings about the candidates."""
    found = _candidates_in(table)
    if found is None:
        names = {str(action): f"{AVAILABLE}{action}" for action in policy.actions}
        present = set(table.names)
        columns = {action: name for action, name in names.items() if name in present}
        available = offered(table, policy.actions, columns, default=True) if columns else None
        return from_values(policy.actions).take(pa.array(policy.action_index(context, available))), []
    candidates, labels = found
    slots = policy.choose_among(context, candidates, labels)
    items = candidates.items[np.arange(len(slots)), slots]
    wanted = [feature.name for feature in policy.candidate_features or ()]
    places = match_labels([feature.name for feature in candidates.features], wanted)
    absent = [name for name, place in zip(wanted, places, strict=True) if place < 0 and policy.catalogue is None]
    warning = (
        f"The candidates in {table.name} lack features that the policy uses, which count as missing: {listing(absent)}."
    )
    return from_values(labels).take(pa.array(items)), [warning] if absent else []


def with_actions(policy: Policy, table: Table) -> tuple[pa.Table, list[str]]:
    """The cells as they were and an `action` column, with whatever the user should be told.

    A column such as `available:call` says in which rows that action is on offer. In a log with candidates, each row
    gets one of its own.
    """
    policy = policy.narrowed(table.has)
    context = as_context(table, policy.features)
    actions, about_candidates = _chosen(policy, table, context)
    warnings = [*policy.warnings, *unseen_categories(context), *about_candidates]
    blank = np.flatnonzero(np.isnan(context.values).all(axis=1))
    if context.features and len(blank):
        warnings.append(
            f"Every column that the policy uses is missing in {Location(table.name).rows(blank)} of {table.name}."
        )
    rows = table.to_arrow()
    spare = "input:action"
    if "action" in rows.column_names:
        while spare in rows.column_names:
            spare = f"input:{spare}"
        rows = rows.rename_columns([spare if name == "action" else name for name in rows.column_names])
        warnings.append(f"{table.name} has an action column already. It is kept as {spare!r}.")
    return rows.append_column("action", actions), warnings
