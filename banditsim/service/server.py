"""Running the service: its socket, its upkeep, and a clean end on SIGTERM or Ctrl-C."""

import logging
import signal
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn

from banditsim.errors import InputError, StorageError
from banditsim.online.live.experiment import Experiment
from banditsim.service.folder import StateFolder
from banditsim.service.guard import check_access
from banditsim.service.routes import create_app
from banditsim.service.settings import open_experiment

UPKEEP_SECONDS = 5.0
REQUEST_SECONDS = 10  # in which a caller must send a whole request
_GRACE_SECONDS = 5  # for requests under way when the service is told to end
_TICKS_A_SECOND = 10  # uvicorn's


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
    with _bind(host, port) as listener, open_experiment(file, state, allow_plugins=allow_plugins) as experiment:
        upkeep = Upkeep(experiment, StateFolder(state))
        server = _Server(create_app(experiment, token=token, check_health=upkeep.check_health))
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it has stopped
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        experiment.to_dict()  # loads what the first request would otherwise wait for
        listener.listen(2048)
        name = f"[{host}]" if ":" in host else host
        announce(f"http://{name}:{listener.getsockname()[1]}", experiment)
        upkeep.start()
        try:
            server.run([listener])
        finally:
            upkeep.finish()


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port.") from error
    return listener


class _Server(uvicorn.Server):
    """uvicorn closes a connection that is idle after a reply, but waits for ever on a request that is half sent."""

    def __init__(self, app: Any) -> None:
        config = uvicorn.Config(
            app,
            timeout_graceful_shutdown=_GRACE_SECONDS,
            access_log=False,
            log_level="warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,
        )
        super().__init__(config)
        self._waited: dict[tuple[Any, Any], int] = {}  # seconds, by connection and its latest request

    async def on_tick(self, counter: int) -> bool:
        """Ticks are counted, and not the clock, so that nobody is blamed for the time that a long call took."""
        if counter % _TICKS_A_SECOND == 0:
            self._close_stalled_connections()
        return await super().on_tick(counter)

    def _close_stalled_connections(self) -> None:
        waited = {}
        connections: list[Any] = list(self.server_state.connections)
        for connection in connections:
            request = connection.cycle
            if request is None or request.more_body or request.response_complete:
                seconds = self._waited.get((connection, request), 0) + 1
                waited[connection, request] = seconds
                if seconds > REQUEST_SECONDS:
                    connection.transport.close()
        self._waited = waited


class Upkeep(threading.Thread):
    """Closes windows and brings the log's folder up to date, also while no request comes."""

    def __init__(self, experiment: Experiment, folder: StateFolder) -> None:
        super().__init__()
        self._experiment = experiment
        self._folder = folder
        self._ending = threading.Event()
        self._failure = ""  # of the latest round

    def run(self) -> None:
        while not self._ending.wait(UPKEEP_SECONDS):
            self.do_round()

    def do_round(self) -> None:
        try:
            self._experiment.flush(thorough=False)
            self._failure = ""
        except Exception as error:  # the journal has every row, so the next round can try again
            if str(error) != self._failure:
                logging.getLogger("banditsim").warning("Warning: %s", error)
            self._failure = str(error)

    def finish(self) -> None:
        self._ending.set()
        self.join()

    def check_health(self) -> None:
        """Raise a `StorageError` if the journal or the log cannot be written, even if no call has yet found that."""
        self._experiment.check_writable()
        self._folder.check_room()
        if self._failure:
            raise StorageError(self._failure)
