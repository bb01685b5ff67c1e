"""Building blocks in PyTorch."""

import warnings

import torch
from torch import Tensor, nn

from backtrail.models.configs import Layers
from backtrail.models.layers import LAYER_NORM_EPSILON

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "silu": nn.SiLU, "elu": nn.ELU}


def linear(inputs: int, outputs: int) -> nn.Linear:
    # An action with only discrete parts has a layer with no outputs, which PyTorch warns of.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Initializing zero-element tensors")
        return nn.Linear(inputs, outputs)


class MLP(nn.Module):  # type: ignore[misc]
    """Hidden layers only."""

    def __init__(self, inputs: int, layers: Layers) -> None:
        super().__init__()
        widths = zip((inputs, *layers.hidden), layers.hidden, strict=False)
        self.linears = nn.ModuleList(linear(before, after) for before, after in widths)
        self.norms = nn.ModuleList(
            nn.LayerNorm(width, LAYER_NORM_EPSILON) if layers.layer_norm else nn.Identity()
            for width in layers.hidden
        )
        self.activation = _ACTIVATIONS[layers.activation]()
        self.dropout = nn.Dropout(layers.dropout)

    def forward(self, x: Tensor) -> Tensor:
        for layer, norm in zip(self.linears, self.norms, strict=True):
            x = self.dropout(self.activation(norm(layer(x))))
        return x


class Embedding(nn.Module):  # type: ignore[misc]
    def __init__(self, codes: int, size: int) -> None:
        super().__init__()
        self.table = nn.Parameter(
            torch.cat([torch.zeros(1, size), torch.randn(codes - 1, size) / 2])
        )

    def forward(self, codes: Tensor) -> Tensor:
        return nn.functional.embedding(codes, self.table)
