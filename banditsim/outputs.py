"""Writing files: whole or not at all, and never over something that the user did not offer."""

import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from banditsim.errors import InputError, StorageError


def _cannot_write(path: Path, error: OSError) -> StorageError:
    return StorageError(f"Cannot write {path}: {error.strerror or error}.")


def sync_folder(folder: Path) -> None:
    """Make a folder's names outlive a power cut. Some systems cannot, and do not need to."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_folder(folder: Path) -> None:
    try:
        missing = [parent for parent in (folder, *folder.parents) if not parent.exists()]
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cannot_write(folder, error) from error
    for made in missing:
        sync_folder(made.parent)


def _scratch_beside(path: Path) -> Path:
    make_folder(path.parent)
    return path.with_name(f".{secrets.token_hex(6)}.partial")


def _check_free(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder.")
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {path}: it is not a regular file.")
    if path.exists() and not overwrite:
        raise InputError(
            f"{path} already exists. Choose another name, or replace it with --overwrite (overwrite=True)."
        )


def check_outputs(
    paths: Iterable[str | Path | None], *, overwrite: bool, inputs: Iterable[str | Path | None] = ()
) -> None:
    """Refuse, before any long work, outputs that could not be written or would destroy something."""
    sources = [Path(source) for source in inputs if source is not None and os.path.exists(source)]
    taken: set[Path] = set()
    for path in (Path(path) for path in paths if path is not None):
        try:
            if path.resolve() in taken:
                raise InputError(f"{path} is named for two outputs. Give each its own name.")
            taken.add(path.resolve())
            for source in sources:
                if path.exists() and (path.samefile(source) or source.resolve() in path.resolve().parents):
                    raise InputError(f"{path} is an input of this command and is never overwritten.")
            _check_free(path, overwrite)
            folder = next(parent for parent in path.absolute().parents if parent.exists())
            probe = _scratch_beside(folder / path.name)
            probe.touch()
            probe.unlink()
        except OSError as error:
            raise _cannot_write(path, error) from error


@contextmanager
def atomic(path: str | Path, *, overwrite: bool = True, scratch_name: str | None = None) -> Iterator[Path]:
    """Give a scratch path to write to, and move it to `path` once it is safely on disk."""
    path = Path(path)
    scratch = None
    try:
        _check_free(path, overwrite)
        scratch = _scratch_beside(path.resolve())
        scratch = scratch.with_name(scratch_name or scratch.name)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            scratch.chmod(path.stat().st_mode)
        _check_free(path, overwrite)  # again, since writing may have taken long
        scratch.replace(path.resolve())
        sync_folder(scratch.parent)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        if scratch is not None:
            with suppress(OSError):
                scratch.unlink()


def write_text(path: str | Path, text: str, *, overwrite: bool = True) -> None:
    with atomic(path, overwrite=overwrite) as scratch:
        scratch.write_text(text, encoding="utf-8")


def strict_json(value: Any) -> str:
    """JSON that any parser accepts: numpy values become plain ones, and NaN and infinity become null."""
    loose = json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item))
    return json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=2)
