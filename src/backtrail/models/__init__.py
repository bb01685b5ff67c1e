"""Encoders and heads, built from configs."""

from backtrail.models.cache import use_compilation_cache
from backtrail.models.configs import Layers, ModelConfig, register_framework
from backtrail.models.encoder_configs import (
    ActorCriticConfig,
    CNNConfig,
    CombinerConfig,
    EmbeddingConfig,
    GRUConfig,
    LSTMConfig,
    MLPConfig,
    TransformerConfig,
)
from backtrail.models.encoder_registry import EncoderConfig, register_encoder
from backtrail.models.head_configs import (
    ActorConfig,
    GaussianHeadConfig,
    ScoreHeadConfig,
    ValueHeadConfig,
)
from backtrail.models.heads import Actor
from backtrail.models.layers import Fixed
from backtrail.models.model import Encoder
from backtrail.models.specs import ModelSpec, SpecError, TensorSpec
from backtrail.models.weights import weights_of, with_weights

use_compilation_cache()

__all__ = [
    "Actor",
    "ActorConfig",
    "ActorCriticConfig",
    "CNNConfig",
    "CombinerConfig",
    "EmbeddingConfig",
    "Encoder",
    "EncoderConfig",
    "Fixed",
    "GRUConfig",
    "GaussianHeadConfig",
    "LSTMConfig",
    "Layers",
    "MLPConfig",
    "ModelConfig",
    "ModelSpec",
    "ScoreHeadConfig",
    "SpecError",
    "TensorSpec",
    "TransformerConfig",
    "ValueHeadConfig",
    "register_encoder",
    "register_framework",
    "weights_of",
    "with_weights",
]
