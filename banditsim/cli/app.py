"""The `banditsim` command. Command files import the library inside their function, which keeps `--help` quick."""

import io
import logging
import sys
from typing import Annotated

import typer

from banditsim.cli.compile import compile_all
from banditsim.cli.evaluate import evaluate
from banditsim.cli.learn import learn
from banditsim.cli.monitor import monitor
from banditsim.cli.plan import plan
from banditsim.cli.predict import predict
from banditsim.cli.replay import replay
from banditsim.cli.run import run
from banditsim.cli.serve import serve
from banditsim.cli.terminal import complain
from banditsim.errors import InputError
from banditsim.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (plan, run, replay, serve, monitor, evaluate, learn, predict):
    app.command()(command)
app.command("compile")(compile_all)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"banditsim {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Simulate, monitor and analyse contextual-bandit experiments."""


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit: with 2 and a message, never a traceback, when the input is at fault."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("banditsim")
    handler = logging.StreamHandler(sys.stderr)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="banditsim")
    except (InputError, OSError) as error:
        complain(f"Error: {error}")
        sys.exit(2)
    except MemoryError:
        complain("Error: out of memory. Use fewer rows, steps or context columns.")
        sys.exit(2)
    finally:
        logger.removeHandler(handler)
