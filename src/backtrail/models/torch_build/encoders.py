"""The encoders in PyTorch. Their configs say what each one computes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from backtrail.coding import CATEGORIES, NUMBERS
from backtrail.models import encoder_configs as configs
from backtrail.models.specs import PREVIOUS_ACTION, PREVIOUS_REWARD
from backtrail.models.torch_build.layers import MLP, Embedding, linear
from backtrail.models.torch_build.model import Encoder, Model, State, Tensors

Build = Callable[[Any], Any]


def _flat(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


class EmbeddingEncoder(Encoder):
    def __init__(self, config: configs.EmbeddingConfig, build: Build) -> None:
        super().__init__(config)
        self.embeddings = nn.ModuleList(Embedding(n, config.size) for n in config.inputs.categories)

    def encode(self, inputs: Tensors, state: State) -> tuple[Tensor, State]:
        codes = inputs[CATEGORIES]
        vectors = [_flat(embed(codes[..., i])) for i, embed in enumerate(self.embeddings)]
        return torch.cat(vectors, dim=-1), state


class CNNEncoder(Encoder):
    def __init__(self, config: configs.CNNConfig, build: Build) -> None:
        super().__init__(config)
        self.convolutions = nn.ModuleList(
            nn.Conv2d(before, after, (min(kernel, height), min(kernel, width)), stride)
            for (height, width, before), (after, kernel, stride) in zip(
                config.planes, config.filters, strict=False
            )
        )
        for convolution in self.convolutions:
            nn.init.kaiming_uniform_(convolution.weight, nonlinearity="relu")
        self.output = linear(math.prod(config.planes[-1]), config.size)

    def encode(self, inputs: Tensors, state: State) -> tuple[Tensor, State]:
        (height, width, channels), frames = self.config.planes[0], self.config.inputs.frames
        x = inputs[self.config.input_name].to(self.output.weight.dtype) / 255
        if not self.config.channels_first:
            x = x.reshape(-1, frames, height, width, channels // frames).permute(0, 1, 4, 2, 3)
        x = x.reshape(-1, channels, height, width)
        for convolution, (below, right) in zip(self.convolutions, self.config.padding, strict=True):
            x = torch.relu(convolution(nn.functional.pad(x, (0, right, 0, below))))
        return torch.relu(self.output(_flat(x.permute(0, 2, 3, 1)))), state


class Combiner(Encoder):
    def __init__(self, config: configs.CombinerConfig, build: Build) -> None:
        super().__init__(config)
        spec = config.inputs
        self.parts = nn.ModuleList(map(build, config.parts))
        embedded = spec.previous_action and spec.discrete
        self.action = (
            Embedding(spec.action_size + 1, config.embedding) if embedded else nn.Identity()
        )

    def encode(self, inputs: Tensors, state: State) -> tuple[Tensor, State]:
        pieces = [inputs[NUMBERS], *(part(inputs)[0] for part in self.parts)]
        if PREVIOUS_ACTION in inputs:
            pieces.append(self.action(inputs[PREVIOUS_ACTION]))
        if PREVIOUS_REWARD in inputs:
            pieces.append(inputs[PREVIOUS_REWARD])
        return torch.cat([_flat(piece) for piece in pieces], dim=-1), state


class MLPEncoder(Encoder):
    def __init__(self, config: configs.MLPConfig, build: Build) -> None:
        super().__init__(config)
        self.tokenizer = build(config.tokens)
        self.mlp = MLP(config.tokens.latent, config.layers)

    def encode(self, inputs: Tensors, state: State) -> tuple[Tensor, State]:
        return self.mlp(self.tokenizer(inputs)[0]), state


class RecurrentEncoder(Encoder):
    def __init__(self, config: configs.RecurrentConfig, build: Build) -> None:
        super().__init__(config)
        self.tokenizer = build(config.tokens)
        kind = nn.GRU if config.kind == "gru" else nn.LSTM
        self.cell = kind(config.tokens.latent, config.size, batch_first=True)

    def encode(self, inputs: Tensors, state: State) -> tuple[Tensor, State]:
        tokens = self.tokenizer(inputs)[0]
        if self.config.kind == "gru":
            latents, hidden = self.cell(tokens, state["hidden"][None])
            return latents, {"hidden": hidden[0]}
        latents, (hidden, cell) = self.cell(tokens, (state["hidden"][None], state["cell"][None]))
        return latents, {"cell": cell[0], "hidden": hidden[0]}


class ActorCriticEncoder(Model):
    def __init__(self, config: configs.ActorCriticConfig, build: Build) -> None:
        super().__init__(config)
        self.actor = build(config.encoder)
        self.critic = None if config.shared or config.inference_only else build(config.encoder)

    def forward(self, inputs: Tensors, state: State | None = None) -> tuple[State, State]:
        if self.config.shared:
            latent, state = self.actor(inputs, state)
            return dict.fromkeys(self.config.roles, latent), state or {}
        latents, carried = {}, State()
        for role in self.config.roles:
            own = state and {
                name: state[f"{role}.{name}"] for name in self.config.encoder.state_specs
            }
            latents[role], after = getattr(self, role)(inputs, own)
            carried |= {f"{role}.{name}": value for name, value in after.items()}
        return latents, carried
