"""`banditsim predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from banditsim.cli import options
from banditsim.cli.terminal import complain
from banditsim.outputs import check_outputs


def predict(
    policy: Annotated[Path, Argument(metavar="POLICY", help="A policy file that learn, run or replay saved.")],
    data: Annotated[Path, Argument(metavar="DATA", help="A table with the columns that the policy uses.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write CSV (or .parquet, .jsonl) instead of printing.")
    ] = None,
    decimal: options.Decimal = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Apply a saved policy to new rows, and print them as CSV with an action column added."""
    from banditsim.data.tables.table import read_table
    from banditsim.data.tables.writing import write_table
    from banditsim.policies.applying import with_actions
    from banditsim.policies.files import load_policy

    check_outputs([out], overwrite=overwrite, inputs=[policy, data])
    rows, warnings = with_actions(load_policy(policy), read_table(data, decimal=decimal))
    write_table(rows, out, overwrite=overwrite)
    for warning in warnings:
        complain(f"Warning: {warning}")
