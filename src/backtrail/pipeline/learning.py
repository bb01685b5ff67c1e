"""Training a run's policy from where the latest trained run left off."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from backtrail import cluster
from backtrail.evaluation.limits import Limit
from backtrail.evaluation.study import Study
from backtrail.jobs import learning
from backtrail.learners import clone_logger
from backtrail.logs import Logs
from backtrail.pipeline.config import Config
from backtrail.pipeline.layout import policy_folder
from backtrail.policy import Policy, load
from backtrail.spec import TrainOptions
from backtrail.training.monitor import EVENTS

_MOST_REMEMBERED_EPISODES = 2_000_000
_MODEL_OPTIONS = {
    "logs": (
        "features", "ignore", "categories", "action", "action_kind", "action_table", "minimise",
    ),
    "training": (
        "algorithm", "hidden", "encoder", "frames", "previous_action", "previous_reward", "policy_of",
    ),
    "set": ("activation", "layer_norm", "embedding", "shared", "reward_scale"),
}  # fmt: skip
_FOR_THE_CLONE = {*_MODEL_OPTIONS["training"], "updates", "batch_size", "gamma", "seed", "memory"}
_OPERATIONAL = {
    "memory", "hold", "devices", "ray", "workers", "transform_workers", "log_every",
    "checkpoint_every",
}  # fmt: skip


def design_of(config: Config, options: TrainOptions) -> dict[str, Any]:
    """The settings that earlier weights cannot be continued across."""
    tables = {
        "logs": config.read.model_dump(mode="json"),
        "training": options.model_dump(mode="json"),
        "set": options.set,
    }
    return {key: tables[table].get(key) for table, keys in _MODEL_OPTIONS.items() for key in keys}


def settings_of(config: Config, held_out: float) -> str:
    """A digest of all that shapes a policy or its gain. Evidence is not carried across a change."""
    parts = [
        config.read.model_dump(mode="json", exclude_defaults=True),
        config.training.model_dump(mode="json", exclude_defaults=True, exclude=_OPERATIONAL),
        config.promotion.model_dump(mode="json", include={"horizon", "effect_steps"}),
        held_out,
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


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


def clone(logs: Logs, options: TrainOptions, workspace: Path, objects: Mapping[str, Any]) -> Policy:
    """A policy that draws its actions as the logging policy did."""
    kept = {name: value for name, value in options.given().items() if name in _FOR_THE_CLONE}
    cloning = TrainOptions.parse(kept | {"algorithm": "bc", "sample": True, "explore": 0})
    encoder = {name: own for name, own in objects.items() if name == "encoder"}
    return clone_logger(logs, cloning) or learn(logs, cloning, None, workspace, objects=encoder)


def limits_from_start(logs: Logs, options: TrainOptions, start: Policy) -> list[str]:
    """The limits, with `logged` standing for `start`. Otherwise each promotion would loosen them."""
    study, texts = Study.of(logs, gamma=options.gamma, seed=options.seed, memory=options.memory), []
    for limit in map(Limit.parse, options.limit):
        text = limit.text
        if limit.relative:
            drift = study.limit(None, limit, logged=start).terms.estimate().value
            text = f"{limit.name}{'<=' if limit.sign > 0 else '>='}logged{limit.bound - drift:+.6g}"
        texts.append(text)
    return texts


def collect_events(workspace: Path, events: Path) -> None:
    """Add this run's TensorBoard events to those of its ancestors."""
    for found in workspace.rglob(EVENTS):
        shutil.copytree(found, events / found.parent.relative_to(workspace), dirs_exist_ok=True)
