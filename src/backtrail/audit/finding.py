"""What the audit reports."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from backtrail.spec import ReadOptions

_MOST_NAMED = 8

Kind = Literal[
    "echo",
    "after_outcome",
    "propensity",
    "unused_propensity",
    "unused_weight",
    "drift",
    "repeat_users",
    "identifier",
    "wait",
    "copies",
    "reward",
]


@dataclass(frozen=True)
class Finding:
    """Something in a log that is valid, and probably not what its owner meant."""

    kind: Kind
    columns: tuple[str, ...]
    message: str
    """Whole sentences, which name the columns and the fix."""
    fix: str
    """The flag to add, as it is typed. Empty where only a change to the log will do."""
    undermines: bool
    """Whether estimates from this log cannot be trusted until it is fixed."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"columns": list(self.columns)}


def flag(name: str, *values: str) -> str:
    """A flag with its comma-separated values, quoted for a shell."""
    return f"--{name} {shlex.quote(','.join(values))}"


def ignoring(names: Sequence[str], options: ReadOptions) -> str:
    """The flag that leaves these columns out, together with those that already are."""
    return flag("ignore", *dict.fromkeys([*options.ignore, *names]))


def listed(names: Sequence[str]) -> str:
    """Such as `'a', 'b' and 'c'`."""
    quoted = [repr(name) for name in names[:_MOST_NAMED]]
    if len(names) > _MOST_NAMED:
        quoted.append(f"{len(names) - _MOST_NAMED:,} more")
    return " and ".join(filter(None, [", ".join(quoted[:-1]), quoted[-1]]))
