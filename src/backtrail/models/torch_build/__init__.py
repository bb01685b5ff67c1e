"""Configs to plain PyTorch modules, which compute what the JAX ones do."""

from typing import Any

import torch

from backtrail.models import encoder_configs, head_configs
from backtrail.models.configs import ModelConfig
from backtrail.models.torch_build import encoders, heads, transformer
from backtrail.models.torch_build.model import Encoder, carry_weights
from backtrail.spec import OptionError

__all__ = ["Encoder", "build", "carry_weights"]

_MODULES: dict[type[ModelConfig], Any] = {
    encoder_configs.EmbeddingConfig: encoders.EmbeddingEncoder,
    encoder_configs.CNNConfig: encoders.CNNEncoder,
    encoder_configs.CombinerConfig: encoders.Combiner,
    encoder_configs.MLPConfig: encoders.MLPEncoder,
    encoder_configs.GRUConfig: encoders.RecurrentEncoder,
    encoder_configs.LSTMConfig: encoders.RecurrentEncoder,
    encoder_configs.TransformerConfig: transformer.TransformerEncoder,
    encoder_configs.ActorCriticConfig: encoders.ActorCriticEncoder,
    head_configs.ValueHeadConfig: heads.ValueHead,
    head_configs.ScoreHeadConfig: heads.ScoreHead,
    head_configs.GaussianHeadConfig: heads.GaussianHead,
    head_configs.ActorConfig: heads.Actor,
}


def build(config: ModelConfig, seed: int) -> Any:
    # The caller's own random numbers go on as if nothing had been built.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return _build(config)


def _build(config: Any) -> Any:
    if type(config) in _MODULES:
        return _MODULES[type(config)](config, _build)
    if not hasattr(config, "build_torch"):
        raise OptionError(f"{type(config).__name__} has no build for PyTorch; define build_torch.")
    return config.build_torch()
