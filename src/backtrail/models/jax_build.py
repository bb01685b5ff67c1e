"""Configs to JAX models."""

from typing import Any

import jax
import numpy as np

from backtrail.models import encoder_configs, encoders, head_configs, heads, transformer
from backtrail.models.configs import ModelConfig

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
}


def build(config: Any, seed: int | np.random.Generator) -> Any:
    rng = np.random.default_rng(seed)
    if isinstance(config, head_configs.ActorConfig):
        return heads.Actor(config, build(config.encoder, rng), build(config.head, rng))
    if type(config) in _MODULES:
        return _MODULES[type(config)](config, rng, build)
    return config.build_jax(jax.random.key(rng.integers(2**31)))
