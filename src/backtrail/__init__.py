"""Turn logged decisions into a better policy, with honest evidence that it is better."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from backtrail._version import __version__

if TYPE_CHECKING:
    from backtrail.coding import fit_coding
    from backtrail.collect import Collector, Router
    from backtrail.episodes import Episodes, View, returns_to_go
    from backtrail.evaluation import Evaluation
    from backtrail.explanation import Explanation, explain
    from backtrail.jobs import evaluate, train
    from backtrail.learners import register_learner
    from backtrail.logs import Logs
    from backtrail.logs.entry import read
    from backtrail.pipeline import Project
    from backtrail.policy import LearnerState, Policy, Scorer, load, register_scorer
    from backtrail.replay.batches import batches
    from backtrail.replay.buffer import ReplayBuffer
    from backtrail.replay.samplers import Prioritised, Sampler, Uniform
    from backtrail.rollouts import Decision, Record, Rollout, rollout
    from backtrail.spec import BacktrailError, BacktrailWarning, RunError
    from backtrail.tables.format import Content, Format, register_format
    from backtrail.tables.writing import write_table
    from backtrail.training import Progress, Trainer

__all__ = [
    "BacktrailError",
    "BacktrailWarning",
    "Collector",
    "Content",
    "Decision",
    "Episodes",
    "Evaluation",
    "Explanation",
    "Format",
    "LearnerState",
    "Logs",
    "Policy",
    "Prioritised",
    "Progress",
    "Project",
    "Record",
    "ReplayBuffer",
    "Rollout",
    "Router",
    "RunError",
    "Sampler",
    "Scorer",
    "Trainer",
    "Uniform",
    "View",
    "__version__",
    "batches",
    "evaluate",
    "explain",
    "fit_coding",
    "load",
    "read",
    "register_format",
    "register_learner",
    "register_scorer",
    "returns_to_go",
    "rollout",
    "train",
    "write_table",
]

# Names load on first use, so that reading logs never waits for JAX.
_HOMES = {
    "cluster.entry": ("read",),
    "coding": ("fit_coding",),
    "collect": ("Collector", "Router"),
    "episodes": ("Episodes", "View", "returns_to_go"),
    "evaluation": ("Evaluation",),
    "explanation": ("Explanation", "explain"),
    "jobs": ("evaluate", "train"),
    "learners": ("register_learner",),
    "logs": ("Logs",),
    "pipeline": ("Project",),
    "policy": ("LearnerState", "Policy", "Scorer", "load", "register_scorer"),
    "replay.batches": ("batches",),
    "replay.buffer": ("ReplayBuffer",),
    "replay.samplers": ("Prioritised", "Sampler", "Uniform"),
    "rollouts": ("Decision", "Record", "Rollout", "rollout"),
    "spec": ("BacktrailError", "BacktrailWarning", "RunError"),
    "tables.format": ("Content", "Format", "register_format"),
    "tables.writing": ("write_table",),
    "training": ("Progress", "Trainer"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"backtrail.{home}"), name)
    raise AttributeError(f"module 'backtrail' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
