"""Behaviour cloning: predict the logged action."""

from typing import ClassVar

from jaxtyping import Array, PRNGKeyArray

from backtrail.algorithms.base import Algorithm, Report, Step, Task
from backtrail.algorithms.losses import cloning_loss
from backtrail.algorithms.networks import acting_head
from backtrail.algorithms.optimising import Trained
from backtrail.models import Actor, ActorConfig
from backtrail.models.model import subkey
from backtrail.replay.batch import Batch


class BC(Algorithm):
    name: ClassVar = "bc"
    action_kinds: ClassVar = ("discrete", "continuous", "composite")
    bootstraps: ClassVar = False
    earliest_stop: ClassVar = 10
    traced: ClassVar = ("learning_rate",)

    def init(self, task: Task, seed: int) -> Trained[Actor]:
        return Trained.of(
            ActorConfig(encoder=task.encoder, head=acting_head(task)).build(seed=seed)
        )

    def update(
        self, state: Trained[Actor], batch: Batch, step: Step, key: PRNGKeyArray
    ) -> tuple[Trained[Actor], Report]:
        def loss(actor: Actor) -> tuple[Array, Report]:
            latent = batch.encode(actor.encoder, subkey(key, 0))
            errors = cloning_loss(actor.head, latent, batch, subkey(key, 1))
            return batch.mean(errors), Report({"loss": batch.mean(errors)}, errors)

        return state.descend(loss, self.learning_rate)

    def actor(self, state: Trained[Actor]) -> Actor:
        return state.network
