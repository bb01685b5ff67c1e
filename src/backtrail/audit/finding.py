"""What the audit reports."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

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
]


@dataclass(frozen=True)
class Finding:
    """Something in a log that is valid, and probably not what its owner meant."""

    kind: Kind
    columns: tuple[str, ...]
    message: str
    """Whole sentences, which name the columns and the fix."""
    fix: str
    """The flag to add, as it is typed."""
    undermines: bool
    """Whether estimates from this log cannot be trusted until it is fixed."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"columns": list(self.columns)}
