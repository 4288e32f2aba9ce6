import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with Ctrl-C ignored


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets."""
    folder = Path(os.environ.get("BANDITSIM_TEST_DATA", "missing")).resolve()
    if not (folder / "logs").is_dir():
        pytest.skip("BANDITSIM_TEST_DATA does not name the folder of public data sets")
    return folder


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cli(capsys):
    """Run a command in this process."""
    from banditsim.cli.app import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def _terminal_width(monkeypatch):
    """Results wrap to the terminal, and no test should depend on the one that it runs in."""
    monkeypatch.setenv("COLUMNS", "120")
