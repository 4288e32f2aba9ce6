"""The folder that holds a served experiment: its journal, its log, and the settings that it was last started with."""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from banditsim.errors import StorageError
from banditsim.outputs import make_folder, write_text
from banditsim.storage import WriterLock, check_version

VERSION = 1
_OWNER_ONLY = 0o700
_DISK_BLOCK = 4_096


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / "journal"
        self.log = path / "log"
        self.settings = path / "settings.json"

    @property
    def has_experiment(self) -> bool:
        return self.journal.exists() or self.settings.exists() or any(self.log.glob("steps-*.parquet"))

    @contextmanager
    def private(self) -> Iterator[None]:
        """Make the folder if need be, and close it to other users. A start that fails leaves no new folder."""
        strangers = [path for path in self.path.glob("[!.]*") if path.name not in (self.log.name, "lost+found")]
        if self.path.is_file() or (strangers and not self.has_experiment):
            raise StorageError(f"--state takes a new or empty folder, or an earlier service's. {self.path} is neither.")
        is_new = not self.path.exists()
        make_folder(self.path)
        try:
            self.path.chmod(_OWNER_ONLY)
        except OSError as error:  # such as a mounted volume that belongs to someone else
            logging.getLogger("banditsim").warning(
                "Warning: cannot close %s to other users: %s. It holds every context.", self.path, error.strerror
            )
        try:
            yield
        except BaseException:
            if is_new:
                for folder in (self.log, self.path):
                    with suppress(OSError):
                        folder.rmdir()
            raise

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """If the journal is gone or cannot be used, say how to go on."""
        WriterLock(self.journal).release()  # a second service is told only that the folder is in use
        try:
            if not self.journal.exists():
                raise StorageError(f"{self.journal} is missing, so the experiment in {self.path} cannot go on.")
            yield
        except StorageError as error:
            raise StorageError(
                f"{error}\nIf you have a sound copy of the journal, put it back. Otherwise start anew with another "
                f"--state. The decisions so far stay in {self.log}: `banditsim monitor` gives their result, and "
                "warm_start in the service's file teaches them to the new experiment."
            ) from error

    def stored_settings(self) -> dict[str, Any] | None:
        """None if the first start was killed before it wrote them."""
        if not self.settings.exists():
            return None
        try:
            stored = json.loads(self.settings.read_bytes())
            version = stored["version"]
            settings = dict(stored["settings"])
        except (ValueError, LookupError, TypeError) as error:
            raise StorageError(
                f"{self.settings} is damaged. Remove it, and the service takes the file's settings on trust."
            ) from error
        check_version(self.settings, "service", version, VERSION)
        return settings

    def store_settings(self, settings: dict[str, Any]) -> None:
        stamped = {"format": "banditsim service", "version": VERSION, "settings": settings}
        write_text(self.settings, json.dumps(stamped, indent=2) + "\n")

    def check_room(self) -> None:
        """Raise unless the disk takes one more block."""
        try:
            with tempfile.TemporaryFile(dir=self.path, prefix=".") as file:
                file.write(bytes(_DISK_BLOCK))
        except OSError as error:
            raise StorageError(f"Cannot write to {self.path}: {error.strerror or error}.") from error
