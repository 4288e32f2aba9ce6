"""OpenML's data sets, tasks and suites, which the openml package fetches and keeps in its cache.

The files are then read here, because the package's loaders read pickles from its cache and drop rows of sparse files.
"""

import functools
import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import quote, urlparse
from xml.etree import ElementTree

import openml
import requests
from openml._api_calls import _perform_api_call
from openml.tasks.functions import _get_task_description

from banditsim.data.datasets import remote
from banditsim.data.tables.formats import open_source
from banditsim.data.tables.table import Table
from banditsim.errors import InputError
from banditsim.outputs import write_text

_BUSY = 107  # OpenML's code for a database that it could not reach just then
_PAUSES = (0.5, 2.0, 4.0)  # seconds before each further try


def _api_address(server: str) -> str:
    address = re.fullmatch(r"(https?://[^/\s]+)(/\S*)?", server.rstrip("/"))
    if address is None:
        raise InputError(f"--openml-server must be an address such as https://host/api/v1/xml, not {server!r}.")
    return address[1] + (address[2] or "/api/v1/xml")


@contextmanager
def _settings(server: str | None) -> Iterator[None]:
    """openml's settings are global, so they are put back afterwards."""
    impatient_get = functools.partialmethod(requests.Session.get, timeout=remote.SILENCE_SECONDS)
    quiet = logging.NullHandler()  # openml logs to the root logger, which would otherwise start printing
    with ExitStack() as stack:
        if server is not None:
            stack.enter_context(patch.object(openml.config, "server", _api_address(server)))
        stack.enter_context(patch.object(openml.config, "connection_n_retries", 1))
        stack.enter_context(patch.object(requests.Session, "get", impatient_get))  # openml sets no time-out
        stack.enter_context(patch.dict(os.environ, OPENML_SKIP_PARQUET="true"))  # only the ARFF file has a checksum
        logging.getLogger().addHandler(quiet)
        stack.callback(logging.getLogger().removeHandler, quiet)
        yield


def _reason(error: Exception) -> str:
    """Never the text of a network error, which holds the address and with it the user's key."""
    if isinstance(error, TimeoutError | requests.Timeout) or "timed out" in str(error):
        return f"timed out with no answer for {remote.SILENCE_SECONDS:g} seconds"
    if isinstance(error, openml.exceptions.OpenMLServerException | openml.exceptions.OpenMLPrivateDatasetError):
        return f"answered: {error.message.removesuffix(' - None')}"
    if isinstance(error, openml.exceptions.OpenMLHashException):
        return "sent a file that is cut short or damaged (wrong checksum)"
    if isinstance(error, requests.RequestException):
        return "cannot be reached, or broke off the connection"
    return "gave an answer that is not OpenML's, such as an error page"


def _ask(wanted: str, work: Callable[[], remote.Answer], seconds: float | None = None) -> remote.Answer:
    pauses = list(_PAUSES)
    while True:
        try:
            return remote.within(seconds or remote.SILENCE_SECONDS, work)
        except InputError:
            raise
        except Exception as error:  # a bad answer surfaces from openml as anything from KeyError to ExpatError
            if getattr(error, "code", None) != _BUSY or not pauses:
                raise InputError(
                    f"Cannot get OpenML {wanted}: the server at {urlparse(openml.config.server).netloc} "
                    f"{_reason(error)}. Check the id or name, the connection and --openml-server."
                ) from None
            time.sleep(pauses.pop(0))


def _cache(kind: str) -> Path:
    return Path(openml.config.get_cache_directory()) / kind


def _cached_file(number: int) -> Path | None:
    folder = _cache("datasets") / str(number)
    files = (folder / name for name in ("dataset.arff", f"dataset_{number}.pq", "dataset.pq"))
    return next(filter(Path.is_file, files), None)


def _described(number: int, tag: str) -> str:
    """A field of a cached description. The package keeps neither the status nor a way to find a name offline."""
    with suppress(ElementTree.ParseError, OSError):
        root = ElementTree.parse(_cache("datasets") / str(number) / "description.xml")
        return root.findtext(f"{{*}}{tag}", "").strip()
    return ""


def _id_of(name: str) -> int:
    """The oldest active version, as in openml. A cached first version needs no request."""
    numbers = [int(folder.name) for folder in _cache("datasets").glob("*") if folder.name.isdecimal()]
    cached = [each for each in numbers if _described(each, "name").casefold() == name.casefold() and _cached_file(each)]
    if cached and _described(min(cached), "version") == "1":
        return min(cached)

    def oldest() -> int:
        """Not by `list_datasets`, which takes an unknown name for an empty list and leaves the name unquoted."""
        listed = _perform_api_call(f"data/list/data_name/{quote(name, safe='')}/status/active", "get")
        return min(int(item.text or "") for item in ElementTree.fromstring(listed).findall("{*}dataset/{*}did"))

    try:
        return _ask(f"data set {name!r}", oldest)
    except InputError:
        if not cached:
            raise
        return min(cached)


def _is_intact(file: Path, checksum: str | None) -> bool:
    """On Windows, openml saves the file with other line ends."""
    content = file.read_bytes()
    spellings = (content, content.replace(b"\r\n", b"\n"))
    return not checksum or any(hashlib.md5(each, usedforsecurity=False).hexdigest() == checksum for each in spellings)


def _damaged(file: Path, why: object) -> InputError:
    return InputError(f"The cached file {file} is cut short or damaged ({why}). Delete it to download it again.")


def _dataset(number: int) -> tuple[Any, Path]:
    """The package's description of a set, and the file of its data."""
    file = _cached_file(number)
    if file is None:  # with a fresh description, since the file may have moved since one was cached
        download = functools.partial(openml.datasets.get_dataset, number, download_data=True, force_refresh_cache=True)
        dataset = _ask(f"data set {number}", download, remote.DOWNLOAD_SECONDS)
        return dataset, Path(str(dataset.data_file))
    dataset = _ask(f"data set {number}", lambda: openml.datasets.get_dataset(number))
    if file.suffix == ".arff" and not _is_intact(file, dataset.md5_checksum):
        raise _damaged(file, "its checksum is not the one in the description")
    return dataset, file


def _task(wanted: str) -> Any:
    """Not by `get_task`, which also loads a pickle of the set's features."""
    if not wanted.isdecimal():
        raise InputError(f"Name an OpenML task by its id, such as openml:task/31, not {wanted!r}.")
    try:
        task = _ask(f"task {wanted}", lambda: _get_task_description(int(wanted)))
    except InputError:
        (_cache("tasks") / str(int(wanted)) / "task.xml").unlink(missing_ok=True)  # an error page is cached too
        raise
    if not isinstance(task, openml.tasks.OpenMLClassificationTask):
        raise InputError(f"OpenML task {wanted} is {task.task_type.lower()}. Replay needs a classification task.")
    return task


def suite_tasks(wanted: str, server: str | None) -> list[int]:
    """The ids of the tasks of a suite, which is named by its id or its alias. The package does not cache them."""
    if not re.fullmatch(r"\w[\w.-]*", wanted):
        raise InputError(f"Name an OpenML suite by id or alias, such as openml:suite/99, not {wanted!r}.")
    with _settings(server):
        file = _cache("suites") / f"{wanted}.json"
        if not file.exists():
            tasks = _ask(f"suite {wanted}", lambda: openml.study.get_suite(wanted).tasks)
            if not tasks:
                raise InputError(f"OpenML suite {wanted} has no tasks.")
            write_text(file, json.dumps(tasks))
    try:
        return list(map(int, json.loads(file.read_bytes())))
    except (ValueError, TypeError) as error:
        raise _damaged(file, error) from error


def _not_context(dataset: Any, columns: list[str]) -> set[str]:
    """The set's targets, its id and the columns that it says to ignore. One entry may list several."""
    entries = [dataset.default_target_attribute, dataset.row_id_attribute, *(dataset.ignore_attribute or ())]
    names = set()
    for entry in filter(None, entries):
        names |= {entry} if entry in columns else {name.strip(" \"'") for name in entry.split(",")}
    return names


def read_openml(wanted: str, server: str | None) -> Table:
    """The table of a set (by id or name) or of "task/N", with its target and its usable columns marked."""
    if not wanted:
        raise InputError("Name an OpenML data set by id or name, such as openml:31 or openml:credit-g.")
    with _settings(server):
        task = _task(wanted.partition("/")[2]) if wanted.lower().startswith("task/") else None
        if task is not None:
            number = int(task.dataset_id)
        else:
            number = int(wanted) if wanted.isdecimal() and len(wanted) < 18 else _id_of(wanted)
        dataset, file = _dataset(number)
        status = _described(number, "status").replace("_", " ")
    source = open_source(file)
    left_out = _not_context(dataset, list(source.names))
    notes = source.notes
    if status not in ("", "active"):
        notes += (f"OpenML lists data set {number} ({dataset.name}) as {status}, so it may be faulty.",)
    target = dataset.default_target_attribute if task is None else task.target_name
    context = [name for name in source.names if name not in left_out]
    return Table(dataset.name, replace(source, target=target or None, context=context, notes=notes))
