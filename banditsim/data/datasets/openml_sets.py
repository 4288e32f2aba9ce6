"""OpenML's data sets, tasks and suites, with the openml package's settings and in its cache.

After a failed request that package deletes a cache folder, and its loaders read pickles from there and drop rows of
sparse files. So its functions for tasks and suites work in a temporary cache, and data is downloaded here.
"""

import hashlib
import json
import logging
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlparse
from xml.etree import ElementTree

import openml
import requests

from banditsim.data.datasets import remote
from banditsim.data.tables.formats import open_source
from banditsim.data.tables.table import Table
from banditsim.errors import InputError
from banditsim.outputs import atomic

_BUSY = 107  # OpenML's code for a database that it could not reach just then
_PAUSES = (0.5, 2.0, 4.0)  # seconds before each further try
_CLASSIFICATION_TASKS = ("1", "3")  # supervised classification, and learning curves


@dataclass(frozen=True)
class _Description:
    name: str
    version: str
    url: str
    checksum: str
    target: str
    left_out: list[str]
    status: str


def _describe(xml: str | bytes) -> _Description:
    root = ElementTree.fromstring(xml)

    def field(tag: str) -> str:
        return root.findtext(f"{{*}}{tag}", "").strip()

    if not field("name") or not field("url"):
        raise ValueError("it has no name or no address")
    unused = [
        item.text or "" for tag in ("ignore_attribute", "row_id_attribute") for item in root.findall(f"{{*}}{tag}")
    ]
    left_out = [*unused, *(name.strip(" \"'") for names in unused for name in names.split(","))]
    target = field("default_target_attribute")
    return _Description(
        field("name"), field("version"), field("url"), field("md5_checksum"), target, left_out, field("status")
    )


@contextmanager
def _settings(server: str | None) -> Iterator[None]:
    """openml's settings are global, so they are put back afterwards."""
    before = openml.config.server, openml.config.connection_n_retries
    quiet = logging.NullHandler()  # openml logs to the root logger, which would otherwise start printing
    if server is not None:
        address = re.fullmatch(r"(https?://[^/\s]+)(/\S*)?", server.rstrip("/"))
        if address is None:
            raise InputError(f"--openml-server must be an address such as https://host/api/v1/xml, not {server!r}.")
        openml.config.server = address[1] + (address[2] or "/api/v1/xml")
    openml.config.connection_n_retries = 1
    logging.getLogger().addHandler(quiet)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(quiet)
        openml.config.server, openml.config.connection_n_retries = before


def _reason(error: Exception) -> str:
    """Never the text of a network error, which holds the address and with it the user's key."""
    if isinstance(error, TimeoutError | requests.Timeout) or "timed out" in str(error):
        return f"timed out with no answer for {remote.SILENCE_SECONDS:g} seconds"
    if isinstance(error, openml.exceptions.OpenMLServerException):
        return f"answered: {error.message.removesuffix(' - None')}"
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"answered with HTTP status {error.response.status_code}"
    if isinstance(error, requests.RequestException):
        return "cannot be reached, or broke off the connection"
    return "gave an answer that is not OpenML's, such as an error page"


def _ask(wanted: str, work: Callable[[], remote.Answer], seconds: float | None = None) -> remote.Answer:
    pauses = iter(_PAUSES)
    while True:
        try:
            return remote.within(seconds or remote.SILENCE_SECONDS, work)
        except InputError:
            raise
        except Exception as error:  # a bad answer surfaces from openml as anything from KeyError to ExpatError
            if getattr(error, "code", None) != _BUSY or (pause := next(pauses, None)) is None:
                raise InputError(
                    f"Cannot get OpenML {wanted}: the server at {urlparse(openml.config.server).netloc} "
                    f"{_reason(error)}. Check the id or name, the connection and --openml-server."
                ) from None
            time.sleep(pause)


def _get(url: str) -> requests.Response:
    """Streamed, so that a stalled server can be told from a large file."""
    key = {"api_key": openml.config.apikey} if openml.config.apikey else {}
    response = requests.get(url, params=key, stream=True, timeout=remote.SILENCE_SECONDS)
    if not response.ok:
        with suppress(ElementTree.ParseError, ValueError):
            error = ElementTree.fromstring(response.content)
            code, message = int(error.findtext("{*}code", "")), error.findtext("{*}message", "")
            raise openml.exceptions.OpenMLServerException(message, code)
        response.raise_for_status()
    return response


def _call(endpoint: str) -> bytes:
    return _get(f"{openml.config.server.rstrip('/')}/{endpoint}").content


def _cache(kind: str = "datasets") -> Path:
    return Path(openml.config.get_cache_directory()) / kind


def _cached_versions(name: str) -> dict[int, str]:
    versions = {}
    for file in _cache().glob("*/description.xml"):
        with suppress(ElementTree.ParseError, ValueError, OSError):
            description = _describe(file.read_bytes())
            if description.name.casefold() == name.casefold() and _cached_data(file.parent) is not None:
                versions[int(file.parent.name)] = description.version
    return versions


def _id_of(name: str) -> int:
    """The oldest active version, as in openml. A cached first version needs no request."""
    cached = _cached_versions(name)
    if cached and cached[min(cached)] == "1":
        return min(cached)

    def oldest() -> int:
        listed = ElementTree.fromstring(_call(f"data/list/data_name/{quote(name, safe='')}/status/active"))
        return min(int(item.text or "") for item in listed.findall("{*}dataset/{*}did"))

    try:
        return _ask(f"data set {name!r}", oldest)
    except InputError:
        if not cached:
            raise
        return min(cached)


def _damaged(file: Path, why: object) -> InputError:
    return InputError(f"The cached file {file} is cut short or damaged ({why}). Delete it to download it again.")


def _cached(file: Path, parse: Callable[[bytes], remote.Answer]) -> remote.Answer:
    try:
        return parse(file.read_bytes())
    except (ElementTree.ParseError, ValueError, TypeError) as error:
        raise _damaged(file, error) from error


def _keep(file: Path, content: bytes) -> None:
    with atomic(file) as scratch:
        scratch.write_bytes(content)


def _fresh_description(number: int, folder: Path) -> _Description:
    xml, description = _ask(f"data set {number}", lambda: (xml := _call(f"data/{number}"), _describe(xml)))
    _keep(folder / "description.xml", xml)
    return description


def _intact(file: Path, checksum: str) -> bool:
    with file.open("rb") as data:
        if not checksum or hashlib.file_digest(data, _md5).hexdigest() == checksum:
            return True
    return _md5(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest() == checksum  # as openml saves it on Windows


def _md5(data: bytes = b"") -> Any:
    return hashlib.md5(data, usedforsecurity=False)


def _download(description: _Description, file: Path) -> None:
    def fetch(scratch: Path) -> None:
        with _get(description.url) as response, scratch.open("wb") as out:
            out.writelines(response.iter_content(1 << 16))

    with atomic(file) as scratch:
        scratch.touch()
        _ask(f"data set {description.name!r}", lambda: fetch(scratch), remote.DOWNLOAD_SECONDS)
        if not _intact(scratch, description.checksum):
            raise InputError(
                f"The download of {description.name!r} is cut short or damaged (wrong checksum). Try again."
            )


def _cached_data(folder: Path) -> Path | None:
    files = (folder / name for name in ("dataset.arff", f"dataset_{folder.name}.pq", "dataset.pq"))
    return next(filter(Path.is_file, files), None)


def _data_file(number: int) -> tuple[_Description, Path]:
    folder = _cache() / str(number)
    was_cached = (folder / "description.xml").exists()
    description = _cached(folder / "description.xml", _describe) if was_cached else _fresh_description(number, folder)
    if (file := _cached_data(folder)) is not None:
        if file.suffix == ".arff" and not _intact(file, description.checksum):
            raise _damaged(file, "its checksum is not the one in the description")
        return description, file
    file = folder / "dataset.arff"
    try:
        _download(description, file)
    except InputError:  # the file may have moved since its description was cached
        if not was_cached or (fresh := _fresh_description(number, folder)) == description:
            raise
        _download(description := fresh, file)
    return description, file


def _describe_task(xml: bytes) -> tuple[int, str, str | None]:
    """Its data set, its target, and what kind of task it is if not classification."""
    root = ElementTree.fromstring(xml)
    is_classification = root.findtext("{*}task_type_id", "").strip() in _CLASSIFICATION_TASKS
    kind = None if is_classification else root.findtext("{*}task_type", "of another kind").strip()
    return int(root.findtext(".//{*}data_set_id", "")), root.findtext(".//{*}target_feature", "").strip(), kind


def _task(wanted: str) -> tuple[int, str]:
    if not wanted.isdecimal():
        raise InputError(f"Name an OpenML task by its id, such as openml:task/31, not {wanted!r}.")
    own = Path(str(int(wanted))) / "task.xml"
    file, root = _cache("tasks") / own, Path(openml.config.get_cache_directory()).parents[_host_depth()]
    if not file.exists():
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
            openml.config.set_root_cache_directory(temporary)
            try:
                _ask(f"task {wanted}", lambda: openml.tasks.get_task(int(wanted)))
                _keep(file, (_cache("tasks") / own).read_bytes())
            finally:
                openml.config.set_root_cache_directory(root)
    number, target, kind = _cached(file, _describe_task)
    if kind is not None:
        raise InputError(f"OpenML task {wanted} is {kind.lower()}. Replay needs a classification task.")
    return number, target


def _host_depth() -> int:
    """The cache has a folder for each part of the server's name."""
    return urlparse(openml.config.server).netloc.count(".")


def suite_tasks(wanted: str, server: str | None) -> list[int]:
    """The ids of the tasks of a suite, which is named by its id or its alias."""
    if not re.fullmatch(r"\w[\w.-]*", wanted):
        raise InputError(f"Name an OpenML suite by id or alias, such as openml:suite/99, not {wanted!r}.")
    with _settings(server):
        file = _cache("suites") / f"{wanted}.json"
        if not file.exists():
            tasks = _ask(f"suite {wanted}", lambda: openml.study.get_suite(wanted).tasks)
            if not tasks:
                raise InputError(f"OpenML suite {wanted} has no tasks.")
            _keep(file, json.dumps(tasks).encode())
        return _cached(file, lambda text: list(map(int, json.loads(text))))


def read_openml(wanted: str, server: str | None) -> Table:
    """The table of a set (by id or name) or of "task/N", with its target and its usable columns marked."""
    if not wanted:
        raise InputError("Name an OpenML data set by id or name, such as openml:31 or openml:credit-g.")
    with _settings(server):
        if wanted.lower().startswith("task/"):
            number, target = _task(wanted.partition("/")[2])
        else:
            number, target = int(wanted) if wanted.isdecimal() and len(wanted) < 18 else _id_of(wanted), ""
        description, file = _data_file(number)
    source = open_source(file)
    targets = [] if description.target in source.names else [name.strip() for name in description.target.split(",")]
    context = [name for name in source.names if name not in (*description.left_out, *targets)]
    notes = source.notes
    if description.status not in ("", "active"):
        state = description.status.replace("_", " ")
        notes += (f"OpenML lists data set {number} ({description.name}) as {state}, so it may be faulty.",)
    marked = replace(source, target=target or description.target or None, context=context, notes=notes)
    return Table(description.name, marked)
