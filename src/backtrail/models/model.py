"""What every JAX model offers: specs, an initial state, parameter counts and dummy weights."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from backtrail.models.layers import Fixed
from backtrail.models.specs import SpecError, Specs, check_tensors
from backtrail.models.weights import (
    DUMMY_VALUES,
    ParameterCounts,
    dummy_weights,
    weights_of,
    with_weights,
)

Tensors = Mapping[str, Any]
State = dict[str, Any]


def count_parameters(tree: Any) -> ParameterCounts:
    def size(part: Any) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(part) if eqx.is_inexact_array(leaf))

    parts = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, Fixed))
    fixed = size([part for part in parts if isinstance(part, Fixed)])
    return ParameterCounts(size(tree) - fixed, fixed)


class Model(eqx.Module):
    config: Any = eqx.field(static=True)
    """The config that this model was built from."""

    @property
    def input_specs(self) -> Specs:
        return self.config.input_specs  # type: ignore[no-any-return]

    @property
    def output_specs(self) -> Specs:
        return self.config.output_specs  # type: ignore[no-any-return]

    def initial_state(self, batch: int) -> State:
        specs = self.config.state_specs
        return {name: np.zeros((batch, *spec.shape), spec.dtype) for name, spec in specs.items()}

    def parameter_counts(self) -> ParameterCounts:
        return count_parameters(self)

    def with_dummy_weights(self, values: Sequence[float] = DUMMY_VALUES) -> Self:
        return with_weights(self, dummy_weights(weights_of(self), values))


class Encoder(Model):
    """Subclass this and define `encode`. Calls are checked against the config's specs."""

    @abc.abstractmethod
    def encode(
        self, inputs: Tensors, state: State, key: PRNGKeyArray | None
    ) -> tuple[Array, State]:
        """Give the latent and the new state.

        Args:
            inputs: Arrays by name. Their axes are (batch, time, ...) if the encoder has a state,
                and else (batch, ...).
            state: Arrays by the names in the config's `state_specs`; empty if it has none.
            key: A JAX random key for dropout in training, and otherwise None.
        """

    def __call__(
        self, inputs: Tensors, state: State | None = None, *, key: PRNGKeyArray | None = None
    ) -> tuple[Array, State]:
        """The latent and the new state. A key turns dropout on."""
        name, specs = type(self).__name__, self.input_specs
        leading = check_tensors(inputs, specs, f"{name}: the input")
        if self.config.recurrent:
            if len(leading) != 2:
                raise SpecError(
                    f"{name} has a state, so it takes (batch, time) axes, not {leading}."
                )
            state = state or self.initial_state(leading[0])
            check_tensors(state, self.config.state_specs, f"{name}: the state", leading[:1])
            latent, state = self.encode(inputs, state, key)
        else:
            rows = int(np.prod(leading))
            folded = {k: inputs[k].reshape(rows, *spec.shape) for k, spec in specs.items()}
            latent, state = self.encode(folded, {}, key)
            latent = latent.reshape(*leading, *latent.shape[1:])
        check_tensors({"latent": latent}, self.output_specs, f"{name}: the output", leading)
        return latent, state


def subkey(key: PRNGKeyArray | None, place: int) -> PRNGKeyArray | None:
    return None if key is None else jax.random.fold_in(key, place)
