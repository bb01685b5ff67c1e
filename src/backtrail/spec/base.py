"""The base of every option set and stored description: frozen, checked, and renameable."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from backtrail.spec.errors import BacktrailError, OptionError, PolicyError, suggest


class Frozen(BaseModel):
    """An immutable record that refuses unknown keys."""

    # Schemas are built on first use, which keeps them out of start-up.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    renamed: ClassVar[Mapping[str, str]] = {}
    """Old name to new name. The old keyword, config key and flag keep working, with a warning."""

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str = "") -> Self:
        """Build from what a user gave; a wrong key or value raises `OptionError`."""
        prefix = f"{where}: " if where else ""
        given: dict[str, Any] = {}
        for spelling, value in values.items():
            name = spelling.replace("-", "_")
            if name in cls.renamed:
                name = cls.renamed[name]
                message = f"{prefix}{spelling!r} has been renamed; use {name!r}."
                warnings.warn(message, FutureWarning, stacklevel=3)
            if name not in cls.model_fields:
                hint = suggest(name, cls.model_fields, "options")
                raise OptionError(f"{prefix}unknown option {spelling!r}. {hint}")
            if name in given:
                raise OptionError(f"{prefix}{name!r} is given twice, once as {spelling!r}.")
            given[name] = value
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise OptionError(prefix + _explain(error)) from None

    def given(self) -> dict[str, Any]:
        """The values that were set, as opposed to left at their defaults."""
        return {name: getattr(self, name) for name in sorted(self.model_fields_set)}

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some values changed."""
        return self.parse(self.given() | changes)


def _explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    context = problem.get("ctx", {})
    name = str(problem["loc"][0]) if problem["loc"] else ""
    if isinstance(context.get("error"), BacktrailError):
        return f"{name}: {context['error']}" if name else str(context["error"])
    if problem["type"] == "missing":
        return f"{name} is required."
    if problem["type"] == "literal_error":
        choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{name} cannot be {problem['input']!r}. {suggest(str(problem['input']), choices)}"
    return (
        f"{name} cannot be {problem['input']!r}: {problem['msg'][0].lower()}{problem['msg'][1:]}."
    )


def check_version(
    found: object, newest: int, what: str, error: type[BacktrailError] = PolicyError
) -> None:
    """Refuse a stored format that this release does not know."""
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise error(f"{what} has no valid format version (found {found!r}), so it is damaged.")
    if found > newest:
        raise error(
            f"{what} has format version {found}, and this backtrail reads up to version {newest}. "
            "Upgrade backtrail to open it."
        )
