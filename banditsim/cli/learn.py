"""`banditsim learn`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from banditsim.cli import options
from banditsim.cli.options import amounts_by_action, shares_by_action
from banditsim.cli.terminal import progress_bar, show
from banditsim.outputs import check_outputs, write_text


@options.reads_a_log
def learn(
    log: Annotated[Path, Argument(metavar="LOG", help="A table, a folder of Parquet files or a Vowpal Wabbit log.")],
    across: Annotated[
        str | None, Option(metavar="COL", help="Column of sites or times: takes the radius from how much they differ.")
    ] = None,
    delta: Annotated[
        float | None, Option(help="KL radius; 0 maximises the plain mean. By default, one that suits the rewards.")
    ] = None,
    depth: Annotated[str, Option(metavar="N|auto", help="Levels of splits, or auto to cross-validate 0 to 3.")] = "2",
    out: Annotated[Path | None, Option(metavar="FILE.json", help="Save the tree, for predict and evaluate.")] = None,
    sql: Annotated[Path | None, Option(metavar="FILE.sql", help="Save the tree as a SQL CASE expression.")] = None,
    shift: Annotated[
        str, Option(metavar="joint|covariate", help="Let contexts and outcomes move, or only contexts.")
    ] = "joint",
    population: Annotated[
        Path | None, Option(metavar="FILE", help="Contexts of the population that the tree is for.")
    ] = None,
    action_cost: Annotated[
        list[str] | None, Option(metavar="ACTION=AMOUNT", help="What each use of an action costs. Repeatable.")
    ] = None,
    budget: Annotated[
        list[str] | None, Option(metavar="ACTION=SHARE", help="The largest share of rows for an action. Repeatable.")
    ] = None,
    baseline: Annotated[
        str, Option(metavar="P", help="Compare with logged, always:ACTION, uniform, column:COL or a policy file.")
    ] = "logged",
    guardrail: Annotated[list[str] | None, Option(metavar="COL", help="Report this outcome too. Repeatable.")] = None,
    min_leaf: Annotated[int | None, Option(help="Fewest rows in a leaf. By default ten for each action.")] = None,
    estimator: Annotated[
        str, Option(metavar="augmented|stable|plain|full", help="How trees are scored while learning.")
    ] = "augmented",
    search: Annotated[str, Option(metavar="auto|exact|lookahead|greedy", help="How trees are searched.")] = "auto",
    seconds: Annotated[float | None, Option(help="Time budget for all searches together.")] = None,
    jobs: Annotated[int | None, Option(help="Threads. By default one a core.")] = None,
    *,
    reading: options.Reading,
    level: options.Level = 0.95,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    report: options.Report = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Learn a robust decision tree from a log, and report its value on held-out rows."""
    from banditsim.offline.learning import learn_tree

    check_outputs([out, sql, report], overwrite=overwrite, inputs=[log, population, baseline])
    with progress_bar("Learning") as progress:
        result = learn_tree(
            log,
            across=across,
            delta=delta,
            depth=int(depth) if depth.removeprefix("-").isdecimal() else depth,
            shift=shift,
            population=population,
            action_costs=amounts_by_action("--action-cost", action_cost or []),
            budget=shares_by_action("--budget", budget or []),
            baseline=baseline,
            guardrail=guardrail or (),
            min_leaf=min_leaf,
            estimator=estimator,
            search=search,
            seconds=seconds,
            jobs=jobs,
            level=level,
            seed=seed,
            progress=progress,
            **reading,
        )
    if out is not None:
        result.tree.save(out, overwrite=overwrite)
    if sql is not None:
        write_text(sql, result.tree.to_sql() + "\n", overwrite=overwrite)
    show(result, as_json=as_json, report=report)
