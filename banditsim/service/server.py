"""Running the service: its socket, its upkeep, and a clean end on SIGTERM or Ctrl-C."""

import logging
import signal
import socket
import threading
from collections.abc import Callable
from pathlib import Path

import uvicorn

from banditsim.errors import InputError
from banditsim.online.live.experiment import Experiment
from banditsim.service.guard import check_access
from banditsim.service.routes import create_app
from banditsim.service.settings import open_experiment

UPKEEP_SECONDS = 5.0
_GRACE_SECONDS = 5  # for requests under way when the service is told to end


def serve(
    file: Path,
    state: Path,
    *,
    host: str,
    port: int,
    token: str | None,
    allow_plugins: bool,
    announce: Callable[[str, Experiment], None],
) -> None:
    """Serve until a signal comes. `announce` gets the address and the experiment, once requests can be made."""
    check_access(host, token)
    ending = threading.Event()
    with _bind(host, port) as listener, open_experiment(file, state, allow_plugins=allow_plugins) as experiment:
        app = create_app(experiment, token=token)
        options = {"access_log": False, "log_level": "warning", "lifespan": "off", "ws": "none", "proxy_headers": False}
        server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=_GRACE_SECONDS, **options))  # type: ignore[arg-type]
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it has stopped
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        experiment.to_dict()  # compiles what the first request would otherwise wait for
        upkeep = threading.Thread(target=_keep_up, args=(experiment, ending))
        listener.listen(2048)
        announce(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}", experiment)
        upkeep.start()
        try:
            server.run([listener])
        finally:
            ending.set()
            upkeep.join()


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port.") from error
    return listener


def _keep_up(experiment: Experiment, ending: threading.Event) -> None:
    """Close windows and bring the log's folder up to date, also while no request comes."""
    while not ending.wait(UPKEEP_SECONDS):
        try:
            experiment.flush(thorough=False)
        except Exception as error:  # the journal has every row, so the next round can try again
            logging.getLogger("banditsim").warning("Warning: %s", error)
