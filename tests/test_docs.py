"""The docs' code runs: every `python` block, and each `backtrail` line of every `sh` block.

A page runs from top to bottom in one folder that holds the demo's log. `console` blocks do not run.
"""

import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest

import backtrail as bt
from backtrail.demo import simulate

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_code_runs(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", script := ModuleType("page"))
    bt.write_table(simulate(1000, seed=0), "decisions.csv")
    for language, code in BLOCK.findall(page.read_text()):
        if language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                if line.startswith("backtrail "):
                    done = cli(*shlex.split(line, comments=True)[1:])
                    assert done.status == 0, f"{line}\n{done.err}"
        elif "import torch" not in code or find_spec("torch"):
            exec(compile(code, page.name, "exec"), vars(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
