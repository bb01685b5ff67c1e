"""The public API as the site shows it: the names in `tests/surface.json`, with their docstrings."""

import copy
import json
from functools import cache
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[2]
SURFACE = json.loads((ROOT / "tests" / "surface.json").read_text())
NAMES = [name.removeprefix("backtrail.") for name in SURFACE["python"] if "(" not in name]
# These functions take each field of an option class as a keyword.
OPTIONS = {"read": "spec.ReadOptions", "train": "spec.TrainOptions"}


class FieldDescriptions(griffe.Extension):
    """The description of a pydantic field is its docstring, and its default is its value."""

    def on_attribute_instance(self, *, attr, **_):
        call = attr.value
        if not isinstance(call, griffe.ExprCall) or str(call.function) != "Field":
            return
        keywords = {a.name: a.value for a in call.arguments if isinstance(a, griffe.ExprKeyword)}
        positional = [a for a in call.arguments if not isinstance(a, griffe.ExprKeyword)]
        attr.value = positional[0] if positional else keywords.get("default")
        if "description" in keywords and not attr.docstring:
            text = griffe.dynamic_import(attr.parent.path).model_fields[attr.name].description
            attr.docstring = griffe.Docstring(text, parent=attr, parser="google")


class PublicAPI(FieldDescriptions):
    """Classes show their public members alone, and `read` and `train` show their options."""

    def on_package(self, *, pkg, **_):
        for name, options in OPTIONS.items():
            _add_options(find(pkg, name), find(pkg, options))
        classes = {name: cls for name in NAMES if (cls := lookup(pkg, name)) and cls.is_class}
        # All are worked out first, since a class may take its docstrings from another.
        shown = [(cls, *_public_face(name, cls)) for name, cls in classes.items()]
        for cls, members, attributes in {each[0].path: each for each in shown}.values():
            cls.members = members
            _add_section(cls, "Attributes", attributes)


def _add_section(thing, title, entries):
    lines = [f"    {name}: {' '.join(text.split())}" for name, text in entries.items()]
    if lines and thing.docstring:
        thing.docstring.value += f"\n\n{title}:\n" + "\n".join(lines)


def _add_options(function, options):
    names = [name for name in options.members if name in function.parameters]
    wanted = {name: description(options, name) for name in names if name not in listed(function)}
    _add_section(function, "Keyword Args", wanted)


def _public_face(name, cls):
    """The members to keep, and the entries for a list of attributes, which is shorter than headings."""
    members = {key: cls.members[key] for key in ["__init__"] if key in cls.members}
    attributes = {}
    in_source_order = dict.fromkeys(key for each in lineage(cls) for key in each.members)
    for key in (key for key in in_source_order if f"{name}.{key}" in NAMES):
        nearest = next(each.members[key] for each in lineage(cls) if key in each.members)
        members[key] = member = copy.copy(documented(cls, key) or nearest)
        member.parent = cls
        if member.is_attribute:
            member.docstring = None
            is_set = isinstance(getattr(nearest, "value", None), str) and nearest.value != "None"
            if key not in listed(cls):
                default = f" Default: `{nearest.value}`." if is_set else ""
                attributes[key] = description(cls, key) + default
    return members, attributes


@cache
def load():
    extensions = griffe.load_extensions(FieldDescriptions)
    return griffe.load(
        "backtrail", search_paths=[ROOT / "src"], extensions=extensions, docstring_parser="google"
    )


def find(package, path):
    thing = package[path]
    return thing.final_target if thing.is_alias else thing


def lookup(package, name):
    """What a public name stands for. A member may be inherited, and is None if undocumented."""
    parent, _, last = name.rpartition(".")
    if parent and (owner := find(package, parent)).is_class:
        return documented(owner, last)
    return find(package, name)


def listed(thing):
    """The entries of a docstring's `Args:` and `Attributes:`, by name."""
    sections = thing.docstring.parse("google", warnings=False) if thing.docstring else []
    return {
        entry.name.lstrip("*"): entry.description
        for section in sections
        if section.kind.value in ("parameters", "other parameters", "attributes")
        for entry in section.value
    }


def lineage(cls):
    return [cls, *cls.mro()]


def documented(cls, name):
    """A member as the nearest class defines it with a docstring: overrides need not repeat one."""
    definitions = [each.members[name] for each in lineage(cls) if name in each.members]
    return next((member for member in definitions if member.docstring), None)


def description(cls, name):
    """What a field means, from its own docstring or from the docstring of a class that has it."""
    for each in lineage(cls):
        if name in each.members and each.members[name].docstring:
            return each.members[name].docstring.value
        if name in listed(each):
            return listed(each)[name]
    return ""
