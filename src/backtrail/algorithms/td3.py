"""TD3, and DDPG as a setting of it. Fujimoto et al. 2018; Lillicrap et al. 2016.

Nothing holds it to the logged actions, so it suits a loop that keeps exploring, not a fixed log.
"""

from typing import ClassVar

from jaxtyping import Array, PRNGKeyArray

from backtrail.algorithms.base import Report, Step, Task
from backtrail.algorithms.deterministic import Deterministic, TD3State, td3_state, td3_step
from backtrail.algorithms.networks import Critic
from backtrail.replay.batch import Batch

_DDPG = {"critics": 1, "target_noise": 0.0, "delay": 1}


class TD3(Deterministic):
    name: ClassVar = "td3"

    ddpg: bool = False
    """One critic, no noise in the target and no delay."""

    def init(self, task: Task, seed: int) -> TD3State:
        return td3_state(self._in_effect(), task, seed)

    def update(
        self, state: TD3State, batch: Batch, step: Step, key: PRNGKeyArray
    ) -> tuple[TD3State, Report]:
        def actor_loss(critic: Critic, latent: Array, action: Array) -> Array:
            return -batch.mean(critic.one_q(0, latent, action))

        return td3_step(self._in_effect(), state, batch, step, key, actor_loss)

    def _in_effect(self) -> "TD3":
        return self.model_copy(update=_DDPG) if self.ddpg else self
