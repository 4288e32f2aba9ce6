"""`banditsim evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from banditsim.cli import options
from banditsim.cli.options import amounts_by_action
from banditsim.cli.terminal import progress_bar, show
from banditsim.errors import InputError
from banditsim.outputs import check_outputs

_POLICY_FORMS = "always:ACTION, uniform, logged, column:COL or a saved policy file"


def _radii(texts: list[str]) -> list[float]:
    try:
        return [float(part) for text in texts for part in text.replace(",", " ").split()]
    except ValueError as error:
        raise InputError(
            f"--delta takes numbers with commas between them, such as 0,0.1, not {texts[-1]!r}."
        ) from error


@options.reads_a_log
def evaluate(
    log: Annotated[Path, Argument(metavar="LOG", help="A table, a folder of Parquet files or a Vowpal Wabbit log.")],
    control: Annotated[
        str | None, Option(metavar="ACTION", help="Without --policy: compare every action with this one.")
    ] = None,
    policy: Annotated[
        list[str] | None, Option(metavar="P", help=f"{_POLICY_FORMS}. Repeat it to compare several.")
    ] = None,
    across: Annotated[
        str | None, Option(metavar="COL", help="Column of sites or times: adds what a new site or period would reach.")
    ] = None,
    delta: Annotated[
        list[str] | None, Option(metavar="0,0.1", help="Sizes of shift, as KL radii: adds the worst case within each.")
    ] = None,
    baseline: Annotated[str | None, Option(metavar="P", help="A policy to beat; logged is the status quo.")] = None,
    threshold: Annotated[
        float | None, Option(metavar="V", help="Find the radius at which the policy stops beating this value.")
    ] = None,
    shift: Annotated[
        str, Option(metavar="joint|covariate", help="Let contexts and outcomes move, or only contexts.")
    ] = "joint",
    population: Annotated[
        Path | None, Option(metavar="FILE", help="Contexts of a new population: adds the value there.")
    ] = None,
    estimator: Annotated[str, Option(metavar="stable|plain|full", help="Estimator for the joint ball.")] = "stable",
    by: Annotated[str | None, Option(metavar="COL", help="Add the figures for each group of this column.")] = None,
    guardrail: Annotated[list[str] | None, Option(metavar="COL", help="Report this outcome too. Repeatable.")] = None,
    action_cost: Annotated[
        list[str] | None,
        Option(metavar="ACTION=AMOUNT", help="What each use of an action costs. By default, a saved policy's costs."),
    ] = None,
    *,
    reading: options.Reading,
    level: options.Level = 0.95,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    report: options.Report = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Compare the actions of an experiment, or estimate what a policy is worth, also if the population shifts."""
    from banditsim.offline import evaluation

    policy = policy or []
    several = {name: name for name in policy} or None
    check_outputs([report], overwrite=overwrite, inputs=[log, population, baseline, *policy])
    with progress_bar("Reading the log") as progress:
        result = evaluation.evaluate(
            log,
            policy[0] if len(policy) == 1 else several,
            control=control,
            across=across,
            delta=_radii(delta) if delta else None,
            baseline=baseline,
            threshold=threshold,
            shift=shift,
            population=population,
            by=by,
            guardrail=guardrail or (),
            action_costs=amounts_by_action("--action-cost", action_cost) if action_cost else None,
            estimator=estimator,
            level=level,
            seed=seed,
            progress=progress,
            **reading,
        )
    show(result, as_json=as_json, report=report)
