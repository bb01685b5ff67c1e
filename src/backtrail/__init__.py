"""Turn logged decisions into a better policy, with honest evidence that it is better."""

from importlib import import_module
from typing import Any

from backtrail._version import __version__ as __version__

# Names load on first use, so that reading logs never waits for JAX.
_HOMES = {
    "BacktrailError": "spec",
    "BacktrailWarning": "spec",
    "Episodes": "episodes",
    "View": "episodes",
    "Logs": "logs",
    "read": "cluster.entry",
    "register_format": "logs",
    "batches": "replay.batches",
    "Policy": "policy",
    "load": "policy",
    "Collector": "collect",
    "rollout": "collect",
    "Evaluation": "evaluation",
    "evaluate": "jobs",
    "train": "jobs",
    "Project": "pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'backtrail' has no attribute {name!r}")
    return getattr(import_module(f"backtrail.{_HOMES[name]}"), name)
