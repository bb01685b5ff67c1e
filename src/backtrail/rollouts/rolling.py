"""Run a policy in an environment."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from backtrail.episodes import Episodes
from backtrail.policy import as_policy, is_baseline
from backtrail.rollouts.environments import is_environment
from backtrail.rollouts.playing import RolloutRequest, play, play_apart
from backtrail.rollouts.progress import progress_of
from backtrail.rollouts.recorder import FILE_ROWS
from backtrail.rollouts.recording import open_recording
from backtrail.rollouts.results import Rollout
from backtrail.spec import LogError, OptionError

Executor = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]

DEFAULT_EPISODES = 10
_COPIES = 16
# Each copy leaves one episode open, so a short run has few copies.
_STEPS_PER_COPY = 5_000
_EPISODES_PER_TASK = 2_000


def rollout(
    policy: Any,
    env: Any,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    rescale: bool = False,
    sample: bool | None = None,
    explore: float | None = None,
    noise_correlation: float = 0.0,
    env_options: Mapping[str, Any] | None = None,
    copies: int | None = None,
    record: str | os.PathLike[str] | None = None,
    append: bool = False,
    compression: str = "snappy",
    file_rows: int = FILE_ROWS,
    keep: bool = True,
    video: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    workers: int = 1,
    progress: bool = False,
) -> Rollout:
    """Play a policy in a Gymnasium or PettingZoo environment, and report its returns.

    Args:
        policy: A `Policy` or its path, "uniform" (or "random"), "always:ACTION", a function from an
            observation to an action, or a dict of those by agent.
        env: An id, `module:Id`, a function that makes an environment, or an environment itself.
        episodes: The whole episodes to play; 10 by default.
        steps: Play exactly this many steps of the environment instead.
        seed: Episode i starts from `reset(seed=seed + i)`, and is the same for any number of
            `copies` and `workers`.
        rescale: Map actions in -1..1 onto the environment's bounds.
        sample: Draw actions from the policy's distribution, or take its best. By default, as it was
            saved.
        explore: How much to explore, in place of the policy's own setting.
        noise_correlation: From 0 to below 1: how much each random choice resembles the agent's last
            one.
        env_options: Keywords for making the environment.
        copies: The environments that run side by side, and share each forward pass.
        record: A folder to write the steps to, as an episode store.
        append: Add to a store that is already there.
        compression: That of the store's Parquet files.
        file_rows: The steps in each file of the store.
        keep: Without `record`, hold the steps in memory for `Rollout.logs`.
        video: A .gif file to show an episode in.
        executor: A parallel map, `executor(function, tasks)`, that plays on other processes.
        workers: The number of the executor's processes.
        progress: Show progress on the terminal.

    Example:
        ```python
        import backtrail as bt

        played = bt.rollout("random", "CartPole-v1", episodes=5)
        print(played.mean_return, played.logs())
        ```
    """
    _check(episodes, steps, seed, noise_correlation, copies, file_rows)
    if is_environment(env) and (env_options or executor):
        raise OptionError(
            "Options and workers need the environment's id or a function that makes it."
        )
    count = episodes or DEFAULT_EPISODES
    actor = _actor(policy, sample, explore)
    if copies is None:
        # A function may keep a history of its own, which episodes side by side would mix up.
        actors = actor.values() if isinstance(actor, Mapping) else [actor]
        copies = 1 if any(map(callable, actors)) else _COPIES
        copies = min(copies, math.ceil(steps / _STEPS_PER_COPY)) if steps else copies
    request = RolloutRequest(
        actor=actor,
        environment=env,
        options=dict(env_options or {}),
        episodes=range(sys.maxsize if steps else count),
        steps=steps,
        seed=seed,
        copies=min(copies, steps or count),
        rescale=rescale,
        sample=sample,
        explore=explore,
        correlation=noise_correlation,
        recorded=keep or record is not None,
        file_rows=file_rows,
        video=None if video is None else os.fspath(video),
    )
    blocks: list[Episodes] = []
    sink = blocks.append if record is None else open_recording(record, compression, append)
    with progress_of(steps or count, "steps" if steps else "episodes", progress) as report:
        if executor is None:
            outcomes, made = play(request, sink, report)
        else:
            outcomes, made = [], 0
            for wave in _waves(request, workers):
                for own, own_steps, own_blocks in executor(play_apart, wave):
                    outcomes, made = outcomes + own, made + own_steps
                    for block in own_blocks:
                        sink(block)
                report(made if steps else wave[-1].episodes.stop)
    if not outcomes:
        raise LogError("The environment ended every episode before any agent could act.")
    outcomes.sort(key=lambda outcome: (outcome.episode, str(outcome.agent)))
    return Rollout(outcomes, made, None if record is None else os.fspath(record), blocks)


def _check(
    episodes: int | None,
    steps: int | None,
    seed: int,
    correlation: float,
    copies: int | None,
    file_rows: int,
) -> None:
    if episodes is not None and steps is not None:
        raise OptionError("Give either --episodes or --steps, not both.")
    counts = {"episodes": episodes, "steps": steps, "copies": copies, "file-rows": file_rows}
    for name, count in counts.items():
        if count is not None and count < 1:
            raise OptionError(f"--{name} must be at least 1, not {count}.")
    if not 0 <= seed < 2**62:
        raise OptionError(f"--seed must lie in 0..2^62, not {seed}.")
    if not 0 <= correlation < 1:
        raise OptionError(f"--noise-correlation must be at least 0 and below 1, not {correlation}.")


def _actor(policy: Any, sample: bool | None, explore: float | None) -> Any:
    if isinstance(policy, Mapping):
        # Agents that are given the same thing keep sharing it, and so one forward pass.
        distinct = {id(one): one for one in policy.values()}
        ready = {key: _actor(one, sample, explore) for key, one in distinct.items()}
        return {agent: ready[id(one)] for agent, one in policy.items()}
    if callable(policy):
        if sample or explore:
            raise OptionError(
                "sample and explore change a policy's acting rule; a function has none."
            )
        return policy
    # A plain rule waits for the environment's actions.
    return policy if is_baseline(policy) else as_policy(policy)


def _waves(request: RolloutRequest, workers: int) -> Iterator[list[RolloutRequest]]:
    """Tasks, a round for all workers at a time, so that their episodes are written as they come."""
    if request.steps:
        shares = [len(range(worker, request.steps, workers)) for worker in range(workers)]
        tasks = [
            replace(request, episodes=request.episodes[worker::workers], steps=share)
            for worker, share in enumerate(shares)
            if share
        ]
    else:
        size = min(math.ceil(len(request.episodes) / workers), _EPISODES_PER_TASK)
        parts = [request.episodes[start : start + size] for start in request.episodes[::size]]
        tasks = [
            replace(request, episodes=part, copies=min(request.copies, len(part))) for part in parts
        ]
    tasks[1:] = [replace(task, video=None) for task in tasks[1:]]
    for start in range(0, len(tasks), workers):
        yield tasks[start : start + workers]
