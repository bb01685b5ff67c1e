"""An encoder as a user would write it, from Equinox's own layers."""

import equinox as eqx
import jax
import jax.numpy as jnp

from backtrail import models


class Gated(models.Encoder):
    mlp: eqx.nn.MLP
    norm: eqx.nn.LayerNorm
    gate: eqx.nn.Linear

    def encode(self, inputs, state, key):
        x = inputs["numbers"]
        hidden = jax.vmap(self.norm)(jax.vmap(self.mlp)(x))
        gated = hidden * jax.nn.softplus(jax.vmap(self.gate)(x)) + jnp.zeros((len(x), 1))
        return (jnp.sort(gated) if self.config.ordered else gated[:, ::-1]), state


@models.register_encoder
class GatedConfig(models.EncoderConfig):
    kind: str = "gated"
    width: int = 8
    ordered: bool = False

    @property
    def latent(self):
        return self.width

    def build_jax(self, key):
        size = self.inputs.numbers
        mlp = eqx.nn.MLP(size, self.width, self.width, 1, jax.nn.gelu, key=key)
        return Gated(
            self, mlp, eqx.nn.LayerNorm(self.width), eqx.nn.Linear(size, self.width, key=key)
        )
