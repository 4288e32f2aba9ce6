"""Where the results of `run` and `replay` go. A folder holds one result, and has one writer, at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from banditsim.cli.terminal import complain, show
from banditsim.errors import InputError
from banditsim.outputs import check_outputs, make_folder

if TYPE_CHECKING:
    from banditsim.report.result import Result

RUN_CHECKPOINT = "checkpoint.npz"
STUDY_CHECKPOINT = "replications.npz"
_KINDS = {RUN_CHECKPOINT: "a single run", STUDY_CHECKPOINT: "replications"}
_FILES = (
    *("summary.json", "report.html", "log.parquet", "trace.parquet", "policy.json", "runs.parquet", "figures.csv"),
    *_KINDS,
)


def _mark(path: Path) -> tuple[int, ...]:
    """Files are written by renaming, so one that was replaced is another file."""
    facts = path.stat()
    return facts.st_ino, facts.st_mtime_ns, facts.st_size


@dataclass(frozen=True)
class Destination:
    out: Path | None
    report: Path | None
    as_json: bool
    overwrite: bool
    resume: bool = False
    inputs: tuple[str, ...] = ()

    @property
    def has_report(self) -> bool:
        return self.out is not None or self.report is not None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer of `out`, or be refused at once. A command that writes nothing leaves no new folder."""
        if self.out is None:
            yield
            return
        from banditsim.storage import WriterLock

        check_outputs([self.out / "summary.json"], overwrite=True)
        new = [folder for folder in (self.out, *self.out.parents) if not folder.exists()]
        make_folder(self.out)
        try:
            with WriterLock(self.out):
                yield
        finally:
            with suppress(OSError):
                for folder in new:
                    folder.rmdir()

    def claim(self, checkpoint: str | None = None) -> None:
        """Refuse, before any work, to write into `out` and the report if that would fail or lose results."""
        if self.resume and (self.out is None or self.overwrite):
            raise InputError("--resume continues the results in --out DIR, and cannot go with --overwrite.")
        paths = [self.out / name for name in _FILES] if self.out else []
        if self.resume and self.out and not (self.out / str(checkpoint)).exists():
            for kind in (kind for name, kind in _KINDS.items() if (self.out / name).exists()):
                raise InputError(f"Cannot resume: {self.out} holds {kind}. Check --replications, or use --overwrite.")
            check_outputs(paths, overwrite=False)
        report = [] if self.out and self.report == self.out / "report.html" else [self.report]
        check_outputs([*paths, *report], overwrite=self.overwrite or self.resume, inputs=self.inputs)

    def saving(self, checkpoint: str) -> dict[str, Any]:
        """The library's options for a checkpoint in `out`."""
        if self.out is None:
            return {}
        return {"checkpoint": self.out / checkpoint, "resume": self.resume, "overwrite": self.overwrite}

    @contextmanager
    def replacing(self, checkpoint: str | None = None) -> Iterator[None]:
        """Once the new result is written, remove the files of an earlier one that it did not replace."""
        earlier = self.out is not None and (self.out / "summary.json").exists()
        names = [name for name in (_FILES if earlier else _KINDS) if name != checkpoint]
        paths = [self.out / name for name in names] if self.out else []
        before = {path: _mark(path) for path in paths if path.exists()}
        yield
        for path, mark in before.items():
            if _mark(path) == mark:
                path.unlink()

    def show(self, result: "Result") -> None:
        show(result, as_json=self.as_json, report=self.report)
        if self.out is not None:
            complain(f"Results are in {self.out}; open {self.out / 'report.html'}.")
