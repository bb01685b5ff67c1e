"""The compiled loop, checkpoints, progress and metrics."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from backtrail.training.monitor import Progress

if TYPE_CHECKING:
    from backtrail.training.fitting import fit
    from backtrail.training.trainer import Trainer

__all__ = ["Progress", "Trainer", "fit"]

# These load on first use, since a table's learners need no JAX.
_HOMES = {"fit": "fitting", "Trainer": "trainer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
