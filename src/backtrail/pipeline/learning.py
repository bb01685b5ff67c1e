"""Training a run's policy from where the latest trained run left off."""

import shutil
from pathlib import Path
from typing import Any

from backtrail import cluster
from backtrail.jobs import learning
from backtrail.logs import Logs
from backtrail.pipeline.config import Config
from backtrail.pipeline.layout import policy_folder
from backtrail.policy import Policy, load
from backtrail.spec import TrainOptions
from backtrail.training.monitor import EVENTS

_MOST_REMEMBERED_EPISODES = 2_000_000
_MODEL_OPTIONS = {
    "logs": ("features", "ignore", "categories", "action", "action_kind", "minimise"),
    "training": (
        "algorithm", "hidden", "encoder", "frames", "previous_action", "previous_reward", "policy_of",
    ),
    "set": ("activation", "layer_norm", "embedding", "shared", "reward_scale"),
}  # fmt: skip


def design_of(config: Config, options: TrainOptions) -> dict[str, Any]:
    """The settings that earlier weights cannot be continued across."""
    tables = {
        "logs": config.read.model_dump(mode="json"),
        "training": options.model_dump(mode="json"),
        "set": options.set,
    }
    return {key: tables[table].get(key) for table, keys in _MODEL_OPTIONS.items() for key in keys}


def load_ancestor(project: Path, run: int) -> Policy:
    policy = load(policy_folder(project, run))
    if policy.learner is not None:
        _ = policy.learner.arrays  # They are read late, and damage must show before training.
        if len(policy.trained_on) <= _MOST_REMEMBERED_EPISODES:
            return policy
    # One that carries no state is fitted anew. Otherwise these lists must not grow for years.
    return policy.replace(trained_on=policy.trained_on[:0], fingerprints=policy.fingerprints[:0])


def learn(
    logs: Logs,
    options: TrainOptions,
    start: Policy | None,
    workspace: Path,
    **more: Any,
) -> Policy:
    """Train, taking up any checkpoint in `workspace`."""
    workspace.mkdir(parents=True, exist_ok=True)
    with cluster.optional(options.ray, options.workers) as machines:
        return learning.learn(
            logs, options, machines, start=start, workspace=workspace, resume=True, **more
        )


def collect_events(workspace: Path, events: Path) -> None:
    """Add this run's TensorBoard events to those of its ancestors."""
    for found in workspace.rglob(EVENTS):
        shutil.copytree(found, events / found.parent.relative_to(workspace), dirs_exist_ok=True)
