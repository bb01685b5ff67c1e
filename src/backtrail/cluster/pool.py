"""Transforms on a pool of Ray actors."""

from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from backtrail.cluster.tasks import DriverContext, TaskResult, own_errors
from backtrail.episodes import Episodes, concatenate
from backtrail.replay.transforms import Transforms

_RESTARTS = 3


class TransformActor:
    def __init__(self, transforms: Any, driver: DriverContext) -> None:
        driver.enter()
        self._transforms = Transforms(transforms)

    def apply(self, episodes: Episodes, policy: Any) -> TaskResult:
        return TaskResult.of(self._transforms.apply, episodes, policy)


def pooled(transforms: Any, actors: int, processors: int, driver: DriverContext) -> Transforms:
    """Each block is divided among the actors, which get the policy of that moment with it.

    The actors go beside the caller where there is room, and end when the result is dropped.
    """
    here = ray.get_runtime_context().get_node_id()
    nearby = NodeAffinitySchedulingStrategy(here, soft=True, _spill_on_unavailable=True)
    remote = ray.remote(
        num_cpus=processors,
        max_restarts=_RESTARTS,
        max_task_retries=_RESTARTS,
        scheduling_strategy=nearby,
    )(TransformActor)
    pool = [remote.remote(transforms, driver) for _ in range(actors)]

    def apply(episodes: Episodes, policy: Any) -> Episodes:
        shared = ray.put(policy)
        shares = np.array_split(np.arange(len(episodes)), max(min(actors, len(episodes)), 1))
        calls = [
            actor.apply.remote(episodes.take(share), shared)
            for actor, share in zip(pool, shares, strict=False)
        ]
        with own_errors():
            parts = [outcome.unwrap() for outcome in ray.get(calls)]
        return concatenate([part for part in parts if len(part)] or parts[:1])

    return Transforms(transforms, elsewhere=apply)
