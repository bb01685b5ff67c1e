"""What every PyTorch model offers, and how weights cross over from JAX."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
import torch
from torch import Tensor, nn

from backtrail.models import layers
from backtrail.models.specs import SpecError, Specs, check_tensors
from backtrail.models.weights import DUMMY_VALUES, ParameterCounts, dummy_weights, weights_of
from backtrail.spec import PolicyError

Tensors = Mapping[str, Tensor]
State = dict[str, Tensor]

_JAX_NAMES = {
    "cell.weight_ih_l0": "from_input.weight",
    "cell.bias_ih_l0": "from_input.bias",
    "cell.weight_hh_l0": "from_hidden.weight",
    "cell.bias_hh_l0": "from_hidden.bias",
}
_TORCH_AXES: dict[type, tuple[int, ...]] = {layers.Linear: (1, 0), layers.Convolution: (3, 2, 0, 1)}


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    @property
    def input_specs(self) -> Specs:
        return self.config.input_specs  # type: ignore[no-any-return]

    @property
    def output_specs(self) -> Specs:
        return self.config.output_specs  # type: ignore[no-any-return]

    def initial_state(self, batch: int) -> State:
        like = next(self.parameters(), torch.zeros(()))
        return {
            k: like.new_zeros(batch, *spec.shape) for k, spec in self.config.state_specs.items()
        }

    def parameter_counts(self) -> ParameterCounts:
        tensors = [tensor for tensor in _named(self).values() if tensor.is_floating_point()]
        trainable = sum(tensor.numel() for tensor in tensors if tensor.requires_grad)
        return ParameterCounts(trainable, sum(tensor.numel() for tensor in tensors) - trainable)

    def with_dummy_weights(self, values: Sequence[float] = DUMMY_VALUES) -> Self:
        """Fills this module in place, as PyTorch's own methods do, and returns it."""
        shapes = {name: np.empty(tensor.shape) for name, tensor in _named(self).items()}
        _assign(self, dummy_weights(shapes, values))
        return self


class Encoder(Model):
    """Subclass this and define `encode`. Calls are checked against the config's specs."""

    def encode(self, inputs: Tensors, state: State) -> tuple[Tensor, State]:
        """Inputs are (batch, time, ...) if the encoder has a state, and else (batch, ...)."""
        raise NotImplementedError

    def forward(self, inputs: Tensors, state: State | None = None) -> tuple[Tensor, State]:
        name, specs = type(self).__name__, self.input_specs
        leading = check_tensors(inputs, specs, f"{name}: the input")
        if self.config.recurrent:
            if len(leading) != 2:
                raise SpecError(
                    f"{name} has a state, so it takes (batch, time) axes, not {leading}."
                )
            state = state or self.initial_state(leading[0])
            check_tensors(state, self.config.state_specs, f"{name}: the state", leading[:1])
            latent, state = self.encode(inputs, state)
        else:
            folded = {key: inputs[key].flatten(0, len(leading) - 1) for key in specs}
            latent, state = self.encode(folded, {})
            latent = latent.unflatten(0, leading)
        check_tensors({"latent": latent}, self.output_specs, f"{name}: the output", leading)
        return latent, state


def carry_weights(source: Any, target: nn.Module) -> None:
    """Copy a JAX model's weights into the PyTorch build of the same config, by their names."""

    def reordered(layer: Any) -> Any:
        if type(layer) not in _TORCH_AXES:
            return layer
        return {"weight": np.transpose(layer.weight, _TORCH_AXES[type(layer)]), "bias": layer.bias}

    weights = weights_of(jax.tree.map(reordered, source, is_leaf=lambda x: type(x) in _TORCH_AXES))
    # PyTorch marks fixed weights with a flag, so it has no wrapper in their names.
    _assign(target, {name.replace(".held", ""): values for name, values in weights.items()})


def _named(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers under the names that they have in JAX."""
    named = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        ending = next((ending for ending in _JAX_NAMES if name.endswith(ending)), "")
        named[name.removesuffix(ending) + _JAX_NAMES.get(ending, "")] = tensor
    return named


def _assign(module: nn.Module, weights: Mapping[str, Any]) -> None:
    tensors = _named(module)
    if differing := sorted(tensors.keys() ^ weights.keys()):
        raise PolicyError(
            f"Only one of the JAX and PyTorch builds has the weight {differing[0]!r}."
        )
    with torch.no_grad():
        for name, tensor in tensors.items():
            values = torch.tensor(np.asarray(weights[name]))
            if values.squeeze().shape != tensor.squeeze().shape:
                raise PolicyError(
                    f"The weight {name!r} has shape {tuple(values.shape)} in JAX, "
                    f"and {tuple(tensor.shape)} in PyTorch."
                )
            tensor.copy_(values.reshape(tensor.shape))
