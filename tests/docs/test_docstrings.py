"""Every public name has a docstring that covers its arguments, and the main ones an example.

`python -m tests.docs.test_docstrings` lists what is missing, file by file.
"""

import re
from collections import defaultdict

import pytest

from scripts.docs import public_api
from scripts.docs.public_api import description, documented, listed

PACKAGE = public_api.load()
WITH_EXAMPLES = [
    *("read", "train", "evaluate", "explain", "load", "rollout", "batches", "write_table"),
    *("Policy.act", "Project", "Collector", "Record", "ReplayBuffer", "Trainer"),
    *("serving.create_app", "demo.simulate"),
]
# The site adds the descriptions of these classes' fields to the arguments of the same names.
OPTIONS = {"read": "spec.ReadOptions", "train": "spec.TrainOptions"}
EXAMPLE = re.compile(r"^( *)```python\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def find(path):
    thing = PACKAGE[path]
    return thing.final_target if thing.is_alias else thing


def arguments_of(name):
    pattern = re.compile(re.escape(f"backtrail.{name}(") + r"(\w+)")
    return [m[1] for entry in public_api.SURFACE["python"] if (m := pattern.match(entry))]


def gaps_in_api():
    for name in (name.removeprefix("backtrail.") for name in public_api.NAMES):
        parent, _, last = name.rpartition(".")
        owner = find(parent) if parent else PACKAGE
        if name == "__version__":
            continue
        if owner.is_class and not description(owner, last):
            yield owner, f"{name}: no docstring"
            continue
        thing = documented(owner, last) if owner.is_class else find(name)
        if thing is None:
            continue
        if not thing.docstring:
            yield thing, f"{name}: no docstring"
        covered = set(listed(thing))
        if name in OPTIONS:
            covered |= set(find(OPTIONS[name]).members)
        if missing := [argument for argument in arguments_of(name) if argument not in covered]:
            yield thing, f"{name}: Args lacks {', '.join(missing)}"
        if name in WITH_EXAMPLES and not (
            thing.docstring and EXAMPLE.search(thing.docstring.value)
        ):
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
    for name in (name.removeprefix("backtrail.") for name in public_api.NAMES):
        parent, _, last = name.rpartition(".")
        is_member = parent and find(parent).is_class
        thing = find(parent).members.get(last) if is_member else find(name)
        if thing and thing.docstring and not name.startswith("pipeline.Project"):
            for margin, code in EXAMPLE.findall(thing.docstring.value):
                yield pytest.param(re.sub(f"(?m)^{margin}", "", code), id=name)


@pytest.mark.parametrize("code", list(examples()))
def test_the_example_runs(code, example_folder):
    exec(code, {})


if __name__ == "__main__":
    by_file = defaultdict(list)
    for thing, gap in [*gaps_in_api(), *gaps_in_options()]:
        by_file[thing.relative_filepath].append(gap)
    for file, gaps in sorted(by_file.items()):
        print(f"{file}: {'; '.join(gaps)}")
