"""The heads in PyTorch, and the actor that puts one on an encoder."""

import math

import torch
from torch import Tensor, nn

from backtrail.models import head_configs as configs
from backtrail.models.head_configs import FORBIDDEN, LOG_STD_RANGE
from backtrail.models.specs import check_tensors
from backtrail.models.torch_build.encoders import Build
from backtrail.models.torch_build.layers import MLP, linear
from backtrail.models.torch_build.model import Model, State, Tensors

Outputs = dict[str, Tensor]


def _forbid(scores: Tensor, allowed: Tensor | None) -> Tensor:
    return scores if allowed is None else scores.masked_fill(~allowed, FORBIDDEN)


def _hidden(head: Model, latent: Tensor) -> Tensor:
    check_tensors({"latent": latent}, head.input_specs, f"{type(head).__name__}: the input")
    return head.mlp(latent)


class ValueHead(Model):
    def __init__(self, config: configs.ValueHeadConfig, build: Build) -> None:
        super().__init__(config)
        self.mlp = MLP(config.latent, config.layers)
        self.output = linear(config.layers.width(config.latent), config.size)

    def forward(self, latent: Tensor) -> Outputs:
        return {"values": self.output(_hidden(self, latent))}


class ScoreHead(Model):
    def __init__(self, config: configs.ScoreHeadConfig, build: Build) -> None:
        super().__init__(config)
        width = config.layers.width(config.latent)
        self.mlp = MLP(config.latent, config.layers)
        self.output = linear(width, config.size)
        self.value = linear(width, 1) if config.duelling else None
        clone = configs.ValueHeadConfig(
            latent=config.latent, layers=config.layers, size=config.size
        )
        self.behaviour = None if config.threshold is None else build(clone)

    def forward(self, latent: Tensor, allowed: Tensor | None = None) -> Outputs:
        hidden = _hidden(self, latent)
        scores = self.output(hidden)
        if self.value is not None:
            scores = self.value(hidden) + scores - scores.amax(-1, keepdim=True)
        scores = _forbid(scores, allowed)
        if self.behaviour is not None and self.config.threshold:
            logits = _forbid(self.behaviour(latent)["values"], allowed)
            floor = logits.amax(-1, keepdim=True) + math.log(self.config.threshold)
            scores = _forbid(scores, logits >= floor)
        return {"scores": scores}


class GaussianHead(Model):
    def __init__(self, config: configs.GaussianHeadConfig, build: Build) -> None:
        super().__init__(config)
        width = config.layers.width(config.latent)
        self.mlp = MLP(config.latent, config.layers)
        self.output = linear(width, config.size)
        self.spread = linear(width, config.size) if config.squashed else None
        self.log_std = None if config.squashed else nn.Parameter(torch.full((config.size,), -1.0))
        self.parts = nn.ModuleList(linear(width, labels) for labels in config.labels)

    def forward(self, latent: Tensor, allowed: Tensor | None = None) -> Outputs:
        hidden = _hidden(self, latent)
        mean = torch.tanh(self.output(hidden))
        log_std: Tensor = self.log_std if self.spread is None else self.spread(hidden)
        log_std = log_std.clamp(*LOG_STD_RANGE).expand_as(mean)
        if self.config.squashed:
            log_std = (log_std + torch.log(1 + 1e-6 - mean * mean)).clamp(min=LOG_STD_RANGE[0])
        logits = [part(hidden) for part in self.parts]
        scores = {"scores": torch.cat(logits, dim=-1)} if logits else {}
        return {"mean": mean, "log_std": log_std} | scores


class Actor(Model):
    def __init__(self, config: configs.ActorConfig, build: Build) -> None:
        super().__init__(config)
        self.encoder, self.head = build(config.encoder), build(config.head)

    def forward(
        self, inputs: Tensors, state: State | None = None, allowed: Tensor | None = None
    ) -> tuple[Outputs, State]:
        latent, after = self.encoder(inputs, state)
        return self.head(latent, allowed), after
