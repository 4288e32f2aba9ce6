"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from banditsim.data.shares import parse_share
from banditsim.errors import InputError

Json = Annotated[bool, Option("--json", help="Print one JSON object instead of text.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a self-contained HTML report.")]
Level = Annotated[float, Option(help="Confidence level of every interval.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier results.")]
Seed = Annotated[int, Option(help="Seed of every random choice.")]

ActionColumn = Annotated[str | None, Option(metavar="COL", help="Column with the action taken.")]
RewardColumn = Annotated[str | None, Option(metavar="COL", help="Column with the outcome, higher being better.")]
CostColumn = Annotated[str | None, Option(metavar="COL", help="Column with the outcome, lower being better.")]
Propensity = Annotated[
    str | None,
    Option(
        metavar="COL|NUMBER|A=0.9,B=0.1|uniform|estimate",
        help="Probability of the action that was taken, or each action's share of the decisions.",
    ),
]
ContextColumns = Annotated[
    str | None, Option(metavar="A,B,C|all|none", help="Columns known before the action. Never guessed.")
]
Decimal = Annotated[
    str | None, Option(metavar=".|,", help="Decimal mark, for a text file whose numbers could be read both ways.")
]
TimeColumn = Annotated[
    str | None, Option("--time", metavar="COL", help="Column that puts the rows in order of decision.")
]
Adaptive = Annotated[bool | None, Option(help="Whether propensities depended on earlier rows. Our own logs say so.")]
UnitColumn = Annotated[
    str | None, Option("--unit", metavar="COL", help="Column naming the user or cluster, if one has several rows.")
]
WeightColumn = Annotated[
    str | None, Option("--weight", metavar="COL", help="Column saying how much of the population a row stands for.")
]
IdColumn = Annotated[
    str | None,
    Option("--id", metavar="COL", help="Column naming each decision. Rows that are exact copies count once."),
]
Cap = Annotated[
    str | None, Option("--cap", metavar="VALUE|99%", help="Lower the outcomes above this value or percentile to it.")
]
Exclude = Annotated[str | None, Option("--exclude", metavar="A,B", help="Columns to leave out of the context.")]
MissingOutcome = Annotated[
    str | None,
    Option("--missing-outcome", metavar="drop|reweight", help="Leave out rows with no outcome, or reweight the rest."),
]


def amounts_by_action(option: str, texts: list[str]) -> dict[str, float]:
    amounts = {}
    for text in texts:
        label, _, amount = text.rpartition("=")
        try:
            amounts[label] = float(amount if label else "")
        except ValueError as error:
            raise InputError(f"{option} takes ACTION=AMOUNT, such as email=0.05, not {text!r}.") from error
    return amounts


def shares_by_action(option: str, texts: list[str]) -> dict[str, float]:
    shares = {}
    for text in texts:
        label, _, given = text.rpartition("=")
        if not label or (share := parse_share(given)) is None:
            raise InputError(f"{option} takes ACTION=SHARE, such as call=0.2, call=20% or call=1/5, not {text!r}.")
        shares[label] = share
    return shares
