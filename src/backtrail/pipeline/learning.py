"""Training a run's policy from where the latest trained run left off."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from backtrail import cluster
from backtrail.logs import Logs
from backtrail.pipeline.config import Config
from backtrail.pipeline.layout import policy_folder
from backtrail.policy import Policy, load
from backtrail.spec import TrainOptions
from backtrail.training.monitor import EVENTS

_MOST_REMEMBERED_EPISODES = 2_000_000
_MODEL_OPTIONS = {
    "logs": ("features", "ignore", "categories", "action", "action_kind"),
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


def load_ancestors(project: Path, run: int) -> dict[str, Policy]:
    """A run's policy by the name "", or under `auto` each of its candidates by its own."""
    candidates = policy_folder(project, run).with_name("candidates")
    if not candidates.is_dir():
        return {"": _bounded(load(policy_folder(project, run)))}
    policies = [load(folder) for folder in sorted(candidates.iterdir())]
    return {policy.training["candidate"]: _bounded(policy) for policy in policies}


def _bounded(policy: Policy) -> Policy:
    """A policy lists all episodes that it and its ancestors saw, which must not grow for years."""
    if policy.learner is not None:
        _ = policy.learner.arrays  # They are read late, and damage must show before training.
    if len(policy.trained_on) <= _MOST_REMEMBERED_EPISODES:
        return policy
    return policy.replace(trained_on=policy.trained_on[:0])


def learn(
    logs: Logs,
    options: TrainOptions,
    ancestors: Mapping[str, Policy],
    workspace: Path,
    out: Path,
    progress: bool,
    objects: Mapping[str, Any],
) -> Policy:
    """Train, taking up any checkpoint in `workspace`. The candidates of `auto` are saved in `out`."""
    workspace.mkdir(parents=True, exist_ok=True)
    shared = {"workspace": workspace, "resume": True, "progress": progress, **objects}
    with cluster.optional(options.ray, options.workers) as machines:
        if options.algorithm != "auto":
            policy: Policy = machines.fit(logs, options, start=ancestors.get(""), **shared)
            return policy
        from backtrail.auto import choose

        machines.check(logs, workspace)
        choice = choose(
            logs, options, start=ancestors or None, test=False, executor=machines.executor, **shared
        )
    # One that this run had no time for is handed on as it was.
    for number, (name, candidate) in enumerate({**ancestors, **choice.candidates}.items()):
        named = candidate.replace(training={**candidate.training, "candidate": name})
        named.save(out / "candidates" / f"{number:02d}")
    return choice.policy


def collect_events(workspace: Path, events: Path) -> None:
    """Add this run's TensorBoard events to those of its ancestors."""
    for found in workspace.rglob(EVENTS):
        shutil.copytree(found, events / found.parent.relative_to(workspace), dirs_exist_ok=True)
