"""What a study script needs around its own work: a command line, and a page for its findings."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from banditsim.errors import InputError
from banditsim.outputs import check_outputs, write_text
from banditsim.report.document import BarChart, Document, Grid, Line, LineChart, Section
from banditsim.report.html import page
from banditsim.report.text import printable, render

__all__ = ["BarChart", "Document", "Grid", "Line", "LineChart", "Section", "run_script"]


def run_script(
    study: Callable[[argparse.Namespace], Document],
    description: str | None = None,
    *,
    more_options: Callable[[argparse.ArgumentParser], object] | None = None,
) -> None:
    """Call `study` with `quick` and `seed` from the command line, print what it finds, and write that as a page."""
    name = f"{Path(sys.argv[0]).stem}.html"
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a small version, to see that it runs")
    parser.add_argument("--seed", type=int, default=0, help="seed of every random choice")
    parser.add_argument("--out", type=Path, default=Path("results"), metavar="DIR", help=f"where to (re)write {name}")
    if more_options is not None:
        more_options(parser)
    options = parser.parse_args()
    try:
        check_outputs([options.out / name], overwrite=True)
        document = study(options)
        print(render(document))
        write_text(options.out / name, page(document))
    except InputError as error:
        parser.exit(2, f"Error: {printable(str(error))}\n")
    print(f"The report is {options.out / name}.", file=sys.stderr)
