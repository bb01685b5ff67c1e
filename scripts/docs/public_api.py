"""The public API as the site shows it: the names in `tests/surface.json`, with their docstrings."""

import json
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[2]
SURFACE = json.loads((ROOT / "tests" / "surface.json").read_text())
NAMES = [name for name in SURFACE["python"] if "(" not in name]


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
            attr.docstring = griffe.Docstring(str(keywords["description"])[1:-1], parent=attr)


def load():
    extensions = griffe.load_extensions(FieldDescriptions)
    return griffe.load(
        "backtrail", search_paths=[ROOT / "src"], extensions=extensions, docstring_parser="google"
    )


def sections(thing, *kinds):
    parsed = thing.docstring.parse("google", warnings=False) if thing.docstring else []
    return [section for section in parsed if section.kind.value in kinds]


def listed(thing):
    """The entries of a docstring's `Args:` and `Attributes:`, by name."""
    found = sections(thing, "parameters", "other parameters", "attributes")
    return {entry.name.lstrip("*"): entry.description for part in found for entry in part.value}


def lineage(cls):
    return [cls, *cls.mro()]


def documented(cls, name):
    """A member as the nearest class defines it with a docstring: overrides need not repeat one."""
    definitions = [each.members[name] for each in lineage(cls) if name in each.members]
    return next((member for member in definitions if member.docstring), None)


def description(cls, name):
    """What a field means, from its own docstring or from the docstring of a class that has it."""
    if member := documented(cls, name):
        return member.docstring.value
    return next((listed(each)[name] for each in lineage(cls) if name in listed(each)), None)
