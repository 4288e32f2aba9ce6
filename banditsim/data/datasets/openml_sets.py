"""OpenML data sets, through the openml package's client, settings and cache.

Its `get_dataset` is avoided on purpose: after a failed request it deletes the set's cache folder, and its loader reads
pickles from there and drops rows of sparse files.
"""

import hashlib
import logging
import re
from collections.abc import Iterator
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
from banditsim.outputs import atomic, write_text


@dataclass(frozen=True)
class _Description:
    name: str
    version: str
    url: str
    checksum: str
    target: str
    left_out: list[str]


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
    return _Description(field("name"), field("version"), field("url"), field("md5_checksum"), target, left_out)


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


@contextmanager
def _asking(wanted: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a bad answer surfaces from openml as anything from KeyError to ExpatError
        raise InputError(
            f"Cannot get OpenML data set {wanted}: the server at {urlparse(openml.config.server).netloc} "
            f"{_reason(error)}. Check the id or name, the connection and --openml-server."
        ) from None


def _call(endpoint: str) -> str:
    return remote.within(remote.SILENCE_SECONDS, lambda: openml._api_calls._perform_api_call(endpoint, "get"))


def _cache() -> Path:
    return Path(openml.config.get_cache_directory()) / "datasets"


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
    try:
        with _asking(repr(name)):
            listed = ElementTree.fromstring(_call(f"data/list/data_name/{quote(name, safe='')}/status/active"))
            return min(int(item.text or "") for item in listed.findall("{*}dataset/{*}did"))
    except InputError:
        if not cached:
            raise
        return min(cached)


def _damaged(file: Path, why: object) -> InputError:
    return InputError(f"The cached file {file} is cut short or damaged ({why}). Delete it to download it again.")


def _description(number: int, folder: Path) -> _Description:
    file = folder / "description.xml"
    if file.exists():
        try:
            return _describe(file.read_bytes())
        except (ElementTree.ParseError, ValueError) as error:
            raise _damaged(file, error) from error
    with _asking(str(number)):
        xml = _call(f"data/{number}")
        description = _describe(xml)
    write_text(file, xml)
    return description


def _intact(file: Path, checksum: str) -> bool:
    with file.open("rb") as data:
        if not checksum or hashlib.file_digest(data, _md5).hexdigest() == checksum:
            return True
    return _md5(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest() == checksum  # as openml saves it on Windows


def _md5(data: bytes = b"") -> Any:
    return hashlib.md5(data, usedforsecurity=False)


def _download(description: _Description, file: Path) -> None:
    """Streamed, so that a stalled server can be told from a large file."""
    key = {"api_key": openml.config.apikey} if openml.config.apikey else {}

    def fetch(scratch: Path) -> None:
        with requests.get(description.url, params=key, stream=True, timeout=remote.SILENCE_SECONDS) as response:
            response.raise_for_status()
            with scratch.open("wb") as out:
                out.writelines(response.iter_content(1 << 16))

    with atomic(file) as scratch:
        scratch.touch()
        with _asking(repr(description.name)):
            remote.within(remote.DOWNLOAD_SECONDS, lambda: fetch(scratch))
        if not _intact(scratch, description.checksum):
            raise InputError(
                f"The download of {description.name!r} is cut short or damaged (wrong checksum). Try again."
            )


def _cached_data(folder: Path) -> Path | None:
    files = (folder / name for name in ("dataset.arff", f"dataset_{folder.name}.pq", "dataset.pq"))
    return next(filter(Path.is_file, files), None)


def read_openml(wanted: str, server: str | None) -> Table:
    """The table of a set, by id or name, with its target and its usable columns marked."""
    if not wanted:
        raise InputError("Name an OpenML data set by id or name, such as openml:31 or openml:credit-g.")
    with _settings(server):
        number = int(wanted) if wanted.isdecimal() and len(wanted) < 18 else _id_of(wanted)
        folder = _cache() / str(number)
        description, file = _description(number, folder), _cached_data(folder)
        if file is None:
            _download(description, file := folder / "dataset.arff")
        elif file.suffix == ".arff" and not _intact(file, description.checksum):
            raise _damaged(file, "its checksum is not the one in the description")
    source = open_source(file)
    context = [name for name in source.names if name not in description.left_out]
    return Table(description.name, replace(source, target=description.target or None, context=context))
