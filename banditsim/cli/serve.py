"""`banditsim serve`: one experiment for many workers, over HTTP."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from banditsim.cli.terminal import complain
from banditsim.errors import InputError

if TYPE_CHECKING:
    from banditsim.online.live.experiment import Experiment


def serve(
    file: Annotated[Path, Argument(metavar="FILE.toml", help='The experiment, such as actions = ["a", "b"].')],
    state: Annotated[
        Path | None, Option(metavar="DIR", help="The folder of its journal and log.  [default: FILE-state]")
    ] = None,
    port: Annotated[int, Option(metavar="P", min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but a loopback address needs a token.")] = "127.0.0.1",
    token: Annotated[
        str | None,
        Option(
            metavar="TEXT", envvar="BANDITSIM_TOKEN", help="A secret that every request must carry. A proxy needs one."
        ),
    ] = None,
    allow_plugins: Annotated[bool, Option("--allow-plugins", help="Run the code that the file names.")] = False,
) -> None:
    """Serve one experiment to many workers over HTTP. A restart goes on from the last acknowledged call."""
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise InputError("serve needs FastAPI and uvicorn. In banditsim's source folder, run pip install '.[serve]'.")
    from banditsim.service import server

    folder = file.parent / f"{file.stem}-state" if state is None else state

    def announce(url: str, experiment: "Experiment") -> None:
        start = f"Going on from {experiment.steps:,} decisions" if experiment.steps else "A new experiment"
        print(f"Serving at {url}", flush=True)
        complain(f"{start}, kept in {folder}. Open that address for the status page. Ctrl-C ends the service.")
        if not experiment.actions:
            complain("The file lists no actions, so each request for a decision must bring its candidates.")
        if token is None:
            complain("There is no token, so only this machine may call. Behind a proxy, set BANDITSIM_TOKEN first.")

    server.serve(file, folder, host=host, port=port, token=token, allow_plugins=allow_plugins, announce=announce)
