"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from banditsim.data.shares import parse_share
from banditsim.errors import InputError

Json = Annotated[bool, Option("--json", help="Print one JSON object instead of text.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a self-contained HTML report.")]
Level = Annotated[float, Option(help="Confidence level of every interval.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier results.")]
Seed = Annotated[int, Option(help="Seed of every random choice.")]
Decimal = Annotated[
    str | None, Option(metavar=".|,", help="Decimal mark, for a text file whose numbers could be read both ways.")
]

Reading = dict[str, Any]  # the options of `read_log` that the user typed


def _text_option(metavar: str, help: str) -> Any:
    return Annotated[str | None, Option(metavar=metavar, help=help)]


_LOG_OPTIONS = {
    "action": _text_option("COL", "Column with the action taken."),
    "reward": _text_option("COL", "Column with the outcome, higher being better."),
    "cost": _text_option("COL", "Column with the outcome, lower being better."),
    "propensity": _text_option(
        "COL|P|SHARES",
        "Probability of the action that was taken: a column, one number such as 0.5, each action's share such as "
        "mail=0.94,none=0.06, or one of the words uniform and estimate.",
    ),
    "context": _text_option("A,B,C|all|none", "Columns known before the action. Never guessed."),
    "exclude": _text_option("A,B", "Columns to leave out of the context."),
    "unit": _text_option("COL", "Column naming the user or cluster, if one has several rows."),
    "weight": _text_option("COL", "Column saying how much of the population a row stands for."),
    "id": _text_option("COL", "Column naming each decision, so that one which was exported twice counts once."),
    "cap": _text_option("VALUE|99%", "Lower the outcomes that are above this value or percentile to it."),
    "missing_outcome": _text_option("drop|reweight", "Leave out rows with no outcome, or reweight the rest."),
    "time": _text_option("COL", "Column that puts the rows in order of decision."),
    "adaptive": Annotated[
        bool | None, Option(help="Whether propensities depended on earlier rows. Our own logs say so.")
    ],
    "decimal": Decimal,
}


def reads_a_log(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of reading a log, in place of its parameter `reading`, which gets those typed."""

    @functools.wraps(command)
    def with_options(**values: Any) -> None:
        reading = {name: values.pop(name) for name in _LOG_OPTIONS}
        command(**values, reading={name: value for name, value in reading.items() if value is not None})

    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        if parameter.name == "reading":
            for name, annotation in _LOG_OPTIONS.items():
                parameters.append(parameter.replace(name=name, annotation=annotation, default=None))
        else:
            parameters.append(parameter)
    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options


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
