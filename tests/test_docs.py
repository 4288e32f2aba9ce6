"""Every Python block and every `banditsim` command in the manual runs, and every link leads somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUNNABLE = [
    page for page in PAGES if re.search(r"^```python|^```sh\nbanditsim ", page.read_text("utf-8"), re.MULTILINE)
]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_examples_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    namespace = {"__name__": "example"}
    for language, text in BLOCK.findall(page.read_text("utf-8")):
        if named := re.match(r"# ([\w-]+\.(?:py|toml))\n", text):  # a block that starts with a file's name is that file
            Path(named[1]).write_text(text, "utf-8")
        if language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        for line in text.replace("\\\n", " ").splitlines() if language == "sh" else ():
            if line.startswith("banditsim "):
                outcome = cli(*shlex.split(line, comments=True)[1:])
                assert outcome.code == 0, f"{line}\n{outcome.err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []
