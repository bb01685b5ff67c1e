"""Every public name has a docstring that covers its arguments, and the main ones an example.

`python -m tests.docs.test_docstrings` lists what is missing, file by file.
"""

import re
import shutil
from collections import defaultdict

import pytest

import backtrail as bt
from backtrail.demo import ROLES, simulate
from scripts.docs import public_api
from scripts.docs.public_api import NAMES, OPTIONS, description, find, listed, lookup
from tests.docs.pages import run_python

PACKAGE = public_api.load()
WITH_EXAMPLES = [
    *("read", "train", "evaluate", "explain", "load", "rollout", "batches", "write_table"),
    *("Policy.act", "Project", "Collector", "Record", "ReplayBuffer", "Trainer"),
    *("serving.create_app", "demo.simulate"),
]
EXAMPLE = re.compile(r"^( *)```python\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def arguments_of(name):
    pattern = re.compile(re.escape(f"backtrail.{name}(") + r"(\w+)")
    return [m[1] for entry in public_api.SURFACE["python"] if (m := pattern.match(entry))]


def gaps_in_api():
    for name in NAMES:
        parent, _, last = name.rpartition(".")
        owner = find(PACKAGE, parent) if parent else PACKAGE
        if owner.is_class and not description(owner, last):
            yield owner, f"{name}: no docstring"
        if name == "__version__" or (thing := lookup(PACKAGE, name)) is None:
            continue
        text = thing.docstring.value if thing.docstring else ""
        if not text:
            yield thing, f"{name}: no docstring"
        covered = {
            *listed(thing),
            *(find(PACKAGE, OPTIONS[name]).members if name in OPTIONS else ()),
        }
        if missing := [argument for argument in arguments_of(name) if argument not in covered]:
            yield thing, f"{name}: Args lacks {', '.join(missing)}"
        if name in WITH_EXAMPLES and not EXAMPLE.search(text):
            yield thing, f"{name}: no Example"


def classes(module):
    for member in module.members.values():
        if not member.is_alias and member.is_module:
            yield from classes(member)
        elif not member.is_alias and member.is_class:
            yield member


def gaps_in_options():
    by_name = {cls.name: cls for cls in classes(PACKAGE)}
    for option in public_api.SURFACE["options"]:
        cls, key = by_name[option.split(".")[0]], option.split(".")[1]
        is_former_name = key not in cls.all_members
        if not is_former_name and not description(cls, key):
            yield cls, f"{option}: no description"


@pytest.mark.parametrize("gaps", [gaps_in_api, gaps_in_options])
def test_nothing_public_is_undocumented(gaps):
    assert [gap for _, gap in gaps()] == []


def examples():
    things = {thing.path: thing for name in NAMES if (thing := lookup(PACKAGE, name))}
    for path, thing in things.items():
        if blocks := EXAMPLE.findall(thing.docstring.value if thing.docstring else ""):
            code = "\n".join(re.sub(f"(?m)^{margin}", "", block) for margin, block in blocks)
            yield pytest.param(code, id=path)


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """What examples take as given: the demo's log, and a policy trained on it."""
    folder = tmp_path_factory.mktemp("examples")
    bt.write_table(simulate(1000, seed=0), folder / "decisions.csv")
    bt.train(bt.read(folder / "decisions.csv", **ROLES), algorithm="linear", out=folder / "policy")
    return folder


@pytest.mark.parametrize("code", list(examples()))
def test_the_example_runs(code, example_files, tmp_path, monkeypatch):
    shutil.copytree(example_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run_python(code)


def test_the_site_shows_every_public_name():
    pages = (public_api.ROOT / "docs" / "reference" / "python").glob("*.md")
    shown = {
        name for page in pages for name in re.findall(r"::: backtrail\.(\S+)", page.read_text())
    }
    wanted = [name for name in NAMES if name.rpartition(".")[0] not in NAMES]
    paths = {find(PACKAGE, name).path for name in [*shown, "__version__"]}
    assert [name for name in wanted if find(PACKAGE, name).path not in paths] == []


if __name__ == "__main__":
    by_file = defaultdict(list)
    for thing, gap in [*gaps_in_api(), *gaps_in_options()]:
        by_file[thing.relative_filepath].append(gap)
    for file, gaps in sorted(by_file.items()):
        print(f"{file}: {'; '.join(gaps)}")
