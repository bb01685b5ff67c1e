"""The networks that actor-critic algorithms are made of."""

from functools import reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from backtrail.algorithms.base import Task
from backtrail.algorithms.losses import pick
from backtrail.models import (
    Actor,
    ActorCriticConfig,
    Encoder,
    GaussianHeadConfig,
    Layers,
    ScoreHeadConfig,
    ValueHeadConfig,
)
from backtrail.models.heads import GaussianHead, ScoreHead, ValueHead
from backtrail.models.model import subkey
from backtrail.replay.batch import Batch
from backtrail.spec import CompositeActions, DiscreteActions


def acting_head(task: Task, **settings: Any) -> ScoreHeadConfig | GaussianHeadConfig:
    """The config of the head that fits a task's actions: scores for labels, or else a Gaussian.

    Args:
        task: Gives the actions, the latent's size and the hidden layers.
        **settings: Further fields of that config.
    """
    actions, shape = task.actions, {"latent": task.encoder.latent, "layers": task.layers}
    if isinstance(actions, DiscreteActions):
        return ScoreHeadConfig.parse(shape | {"size": actions.size} | settings)
    spaces = actions.spaces if isinstance(actions, CompositeActions) else (actions,)
    labels = tuple(space.size for space in spaces if space.kind == "discrete")
    size = actions.size - len(labels)
    return GaussianHeadConfig.parse(shape | {"size": size, "labels": labels} | settings)


class Critic(eqx.Module):
    """Action values, a state value, or both, over one encoder."""

    encoder: Encoder
    q_heads: tuple[ValueHead, ...]
    v_head: ValueHead | None
    gain: float = eqx.field(static=True, default=1.0)
    """Multiplies the heads' outputs. Over a long horizon values are large, and weights grow slowly."""
    labels: tuple[int, ...] = eqx.field(static=True, default=())
    """With mixed actions, the labels of each discrete part. Those parts end an action."""

    def q(self, latent: Array, action: Array, key: PRNGKeyArray | None = None) -> list[Array]:
        """Each head's value of one action per row."""
        return [self.one_q(i, latent, action, subkey(key, i)) for i in range(len(self.q_heads))]

    def one_q(
        self, index: int, latent: Array, action: Array, key: PRNGKeyArray | None = None
    ) -> Array:
        head = self.q_heads[index]
        if jnp.issubdtype(action.dtype, jnp.integer):
            return self.gain * pick(head.values(latent, key), action)
        size = action.shape[-1] - len(self.labels)
        one_hot = [
            jax.nn.one_hot(action[:, size + i].astype(int), n) for i, n in enumerate(self.labels)
        ]
        inputs = jnp.concatenate([latent, action[:, :size], *one_hot], axis=-1)
        return self.gain * head.values(inputs, key)[..., 0]

    def lowest_q(self, latent: Array, action: Array) -> Array:
        return reduce(jnp.minimum, self.q(latent, action))

    def v(self, latent: Array, key: PRNGKeyArray | None = None) -> Array:
        assert self.v_head is not None
        return self.gain * self.v_head.values(latent, key)[..., 0]


class ActorNetwork(eqx.Module):
    """The actor's side. With a shared encoder it has none, and the critic's loss alone trains that."""

    encoder: Encoder | None
    head: ScoreHead | GaussianHead

    def encoder_beside(self, critic: Critic) -> Encoder:
        return critic.encoder if self.encoder is None else self.encoder

    def latent(self, batch: Batch, critic: Critic, key: PRNGKeyArray | None = None) -> Array:
        return batch.encode(self.encoder_beside(critic), key)

    def next_latent(self, batch: Batch, critic: Critic) -> Array:
        return batch.encode_next(self.encoder_beside(critic))

    def as_actor(self, critic: Critic) -> Actor:
        return Actor.of(self.encoder_beside(critic), self.head)


def actor_and_critic(
    task: Task,
    seed: int,
    q_heads: int,
    v_head: bool = False,
    critic_layers: Layers | None = None,
    **head_settings: Any,
) -> tuple[ActorNetwork, Critic]:
    seeds = iter(range(seed * 100, seed * 100 + 100))
    encoders = ActorCriticConfig(encoder=task.encoder, shared=task.shared).build(seed=next(seeds))
    head = acting_head(task, **head_settings).build(seed=next(seeds))
    v = ValueHeadConfig(latent=task.encoder.latent, layers=critic_layers or task.layers)
    if isinstance(head, ScoreHead):
        labels, q = (), v.replace(size=head.config.size)
    else:
        labels = head.config.labels
        q = v.replace(latent=v.latent + head.config.size + sum(labels))

    def value_head(config: ValueHeadConfig) -> ValueHead:
        head: ValueHead = config.build(seed=next(seeds))
        quiet = jax.tree.map(lambda weight: weight / np.float32(task.value_spread), head.output)
        return eqx.tree_at(lambda head: head.output, head, quiet)  # type: ignore[no-any-return]

    critic = Critic(
        encoders.actor if task.shared else encoders.critic,
        tuple(value_head(q) for _ in range(q_heads)),
        value_head(v) if v_head else None,
        task.value_spread,
        labels,
    )
    return ActorNetwork(None if task.shared else encoders.actor, head), critic
