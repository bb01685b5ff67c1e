"""Sequential validation: fits on ever more users, each of which is judged on the users that come next.

Luedtke and van der Laan 2016. Unlike cross-validation, no user's outcome has a say in a policy that
an earlier user is judged with, so the errors are those of a plain mean.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from backtrail.auto.cores import cores, map_on_cores
from backtrail.episodes import Column, Episodes
from backtrail.episodes.hashing import mix, unit_interval
from backtrail.evaluation.fitted_q import Executor
from backtrail.learners.sample import row_limit
from backtrail.logs import Logs
from backtrail.policy import Policy, is_policy, load
from backtrail.spec import TrainOptions

FEWEST_USERS = 30
_STAGES = (0.2, 0.4, 0.6, 0.8)
_RANKED_USERS = 100_000
_PARALLEL_WORK = 150_000
"""Rows times actions, up to eight. With less, a worker takes longer to start than it saves."""

Fit = Callable[[Logs, Path | None, bool], Policy]
"""From some users' logs, a folder of its own for checkpoints, and whether it is a stage."""


class UserOrder:
    """The users in an order that no seed moves, so that no split can be fished for."""

    def __init__(self, logs: Logs) -> None:
        self._logs, self._places = logs, np.zeros(0)
        for block in logs.blocks():
            self._places = np.union1d(self._places, _place(block))
            if len(self._places) > _RANKED_USERS:
                break

    @property
    def is_too_small(self) -> bool:
        return len(self._places) < FEWEST_USERS

    def between(self, first: float, last: float) -> Logs:
        """The users from one share of the way along to another."""
        edges = np.concatenate([[0], self._places[1:], [1]])
        low, high = (edges[round(share * len(self._places))] for share in (first, last))
        return self._logs.select(partial(_within, low, high))


def _place(episodes: Episodes) -> Column:
    # Salted, since the logs may themselves be one side of a split.
    return unit_interval(mix(episodes.key_hash, 0xA070))


def _within(low: float, high: float, episodes: Episodes) -> Column:
    return (low <= _place(episodes)) & (_place(episodes) < high)


@dataclass(frozen=True)
class Stage:
    """One fit, in a form that can travel to a worker."""

    fit: Fit
    users: UserOrder
    share: float
    folder: Path | None
    """Named for all that decides the fit, so that a finished one can be taken up again."""


def fit_stage(stage: Stage) -> Policy:
    if stage.folder is not None and is_policy(stage.folder / "finished"):
        return load(stage.folder / "finished")
    if stage.folder is not None:
        stage.folder.mkdir(parents=True, exist_ok=True)
    policy = stage.fit(stage.users.between(0, stage.share), stage.folder, stage.share < 1)
    if stage.folder is not None:
        policy.save(stage.folder / "finished")
    return policy


def fit_with_stages(
    fit: Fit,
    logs: Logs,
    options: TrainOptions,
    start: Policy | None,
    workspace: Path | None,
    executor: Executor | None,
) -> Policy:
    """The fit on all users, which holds the stages unless there are too few users for any."""
    users = UserOrder(logs)
    run = _name_of_run(logs, options, start) if workspace else ""
    shares = [] if users.is_too_small else list(_STAGES)
    if options.policy_of:  # A stage must be able to act for every agent.
        shares = [each for each in shares if set(users.between(0, each).agents) == set(logs.agents)]
    stages = [
        Stage(fit, users, share, workspace / f"{run}-{share}" if workspace else None)
        for share in (1.0, *reversed(shares))
    ]
    whole, *smaller = executor(fit_stage, stages) if executor else map(fit_stage, stages)
    return whole.replace(stages=tuple(stage.replace(learner=None) for stage in reversed(smaller)))


def on_cores(logs: Logs, options: TrainOptions) -> Executor | None:
    """A core for each stage, if they take long enough to pay for it and fit in memory together."""
    if not logs.in_memory or logs.rows * min(logs.spec.actions.size, 8) < _PARALLEL_WORK:
        return None
    workers = min(cores(), len(_STAGES), row_limit(logs, options.memory) // logs.rows) - 1
    return partial(map_on_cores, workers=workers) if workers > 0 else None


def _name_of_run(logs: Logs, options: TrainOptions, start: Policy | None) -> str:
    settings = options.model_dump_json(exclude={"ray", "workers", "budget"})
    digest = hashlib.sha256(f"{settings} {logs.spec} {start and start.version}".encode())
    for block in logs.blocks():
        for column in (block.identity, block.action, block.reward):
            digest.update(column.tobytes())
    return digest.hexdigest()[:8]
