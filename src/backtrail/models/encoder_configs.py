"""Configs of the built-in encoders, which map inputs and a state to a latent and a new state."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, Self

import numpy as np
from pydantic import (
    PositiveInt,
    field_validator,
    model_serializer,
    model_validator,
)

from backtrail.coding import CATEGORIES
from backtrail.episodes import Column
from backtrail.models.configs import Layers, ModelConfig
from backtrail.models.encoder_registry import AnyEncoder, EncoderConfig, register_encoder
from backtrail.models.specs import Specs, TensorSpec
from backtrail.spec import OptionError


@register_encoder
class EmbeddingConfig(EncoderConfig):
    """A learned vector for each code of each category feature. Code 0, unknown, starts at zeros."""

    kind: Literal["embedding"] = "embedding"
    size: PositiveInt = 8
    """The length of each vector."""

    @property
    def latent(self) -> int:
        return self.inputs.frames * len(self.inputs.categories) * self.size

    @property
    def input_specs(self) -> Specs:
        return MappingProxyType({CATEGORIES: self.inputs.tensors[CATEGORIES]})


@register_encoder
class CNNConfig(EncoderConfig):
    """Convolutions over one image, then a linear map; ReLU follows each.

    Pixels are divided by 255, and stacked frames join the channels. Zeros are added below and to
    the right wherever a stride would otherwise stop short of the edge.
    """

    kind: Literal["cnn"] = "cnn"
    image: str | None = None
    """The input's name. Default: the first image."""
    filters: tuple[tuple[PositiveInt, PositiveInt, PositiveInt], ...] = (
        (16, 4, 2),
        (32, 4, 2),
        (32, 3, 2),
    )
    """Channels, kernel and stride. A kernel shrinks to fit a smaller image."""
    size: PositiveInt = 64
    """The size of the output."""
    channels: Literal["auto", "first", "last"] = "auto"
    """With `auto`, two equal neighbouring axes are height and width; or else the shorter end is
    the channels."""
    revision: Literal[1, 2] = 2
    """Revision 1, which stored policies may have, pads nothing and takes at most 4 channels first."""

    @model_validator(mode="before")
    @classmethod
    def _stored_without_revision(cls, values: Any) -> Any:
        is_stored = isinstance(values, Mapping) and {"kind", "inputs", "filters"} <= values.keys()
        return {"revision": 1, **values} if is_stored else values

    @model_serializer(mode="wrap")
    def _stored_as_before(self, serialise: Any) -> Any:
        """A policy's version is a hash of its configs, and must not change."""
        later = ("channels", "revision") if self.revision == 1 else ()
        return {key: value for key, value in serialise(self).items() if key not in later}

    @property
    def latent(self) -> int:
        return self.size

    @property
    def input_name(self) -> str:
        if not self.inputs.images:
            raise OptionError("The cnn encoder needs an image, and the log has none.")
        return self.image or self.inputs.images[0][0]

    @property
    def input_specs(self) -> Specs:
        return MappingProxyType({self.input_name: self.inputs.tensors[self.input_name]})

    @property
    def image_shape(self) -> tuple[int, ...]:
        return dict(self.inputs.images)[self.input_name]

    @property
    def channels_first(self) -> bool:
        if len(self.image_shape) != 3:
            return False
        first, middle, last = self.image_shape
        if self.revision == 1:
            return first <= 4 < last
        if self.channels != "auto":
            return self.channels == "first"
        return first != middle and (middle == last or first < last)

    @property
    def planes(self) -> list[tuple[int, int, int]]:
        """Height, width and channels before each convolution, and after the last."""
        shape = (*self.image_shape, 1)[:3]
        height, width, channels = (*shape[1:], shape[0]) if self.channels_first else shape
        planes = [(height, width, channels * self.inputs.frames)]
        rounded = math.floor if self.revision == 1 else math.ceil
        for channels, kernel, stride in self.filters:
            height, width = (rounded(max(n - kernel, 0) / stride) + 1 for n in (height, width))
            planes.append((height, width, channels))
        return planes

    @property
    def padding(self) -> list[tuple[int, ...]]:
        """The rows and columns of zeros that are added before each convolution."""
        return [
            tuple(0 if self.revision == 1 else min(kernel - side, 0) % stride for side in plane[:2])
            for plane, (_, kernel, stride) in zip(self.planes, self.filters, strict=False)
        ]


@register_encoder
class CombinerConfig(EncoderConfig):
    """Joins numbers, embedded categories, each image's CNN, the previous action and reward."""

    kind: Literal["combiner"] = "combiner"
    embedding: PositiveInt = 8
    """The length of each category's vector."""
    cnn: CNNConfig = CNNConfig()

    @property
    def parts(self) -> tuple[EncoderConfig, ...]:
        """The configs of the encoders of the categories and of each image."""
        embedding = EmbeddingConfig(inputs=self.inputs, size=self.embedding)
        images = (
            self.cnn.replace(inputs=self.inputs, image=name) for name, _ in self.inputs.images
        )
        return (embedding, *images) if self.inputs.categories else tuple(images)

    @property
    def latent(self) -> int:
        spec = self.inputs
        action = spec.previous_action * (self.embedding if spec.discrete else spec.action_size)
        parts = sum(part.latent for part in self.parts)
        return spec.frames * spec.numbers + parts + action + spec.previous_reward


class _Wrapping(EncoderConfig):
    """An encoder that begins with a stateless one."""

    tokenizer: AnyEncoder
    """The stateless encoder that each step's inputs pass through first."""

    @field_validator("tokenizer")
    @classmethod
    def _is_stateless(cls, tokenizer: EncoderConfig) -> EncoderConfig:
        if tokenizer.recurrent:
            raise OptionError("a tokenizer cannot be recurrent.")
        return tokenizer

    @property
    def tokens(self) -> EncoderConfig:
        """The tokenizer over this encoder's inputs."""
        return self.tokenizer.reading(self.inputs)


@register_encoder
class MLPConfig(_Wrapping):
    """Hidden layers over the combined inputs."""

    kind: Literal["mlp"] = "mlp"
    tokenizer: AnyEncoder = CombinerConfig()
    layers: Layers = Layers()
    """The hidden layers. The last one is the output."""

    @property
    def latent(self) -> int:
        return self.layers.width(self.tokens.latent)


class RecurrentConfig(_Wrapping):
    """A model with a state, over the tokens of (batch, time) inputs."""

    tokenizer: AnyEncoder = MLPConfig(layers=Layers(hidden=(64,)))
    size: PositiveInt = 64
    """The size of the output, and of each part of the state."""

    @property
    def latent(self) -> int:
        return self.size


@register_encoder
class GRUConfig(RecurrentConfig):
    """A gated recurrent unit over the episode so far."""

    kind: Literal["gru"] = "gru"

    @property
    def state_specs(self) -> Specs:
        return MappingProxyType({"hidden": TensorSpec((self.size,))})


@register_encoder
class LSTMConfig(RecurrentConfig):
    """A long short-term memory over the episode so far."""

    kind: Literal["lstm"] = "lstm"

    @property
    def state_specs(self) -> Specs:
        return MappingProxyType(dict.fromkeys(("cell", "hidden"), TensorSpec((self.size,))))


@register_encoder
class TransformerConfig(RecurrentConfig):
    """Causal self-attention over this step and the `context` steps before it, in each block.

    The state holds those steps' keys and values. Position enters as a penalty on distance (ALiBi,
    Press et al. 2022), so an episode may be longer than any in training.
    """

    kind: Literal["transformer"] = "transformer"
    blocks: PositiveInt = 2
    """The number of attention blocks."""
    heads: PositiveInt = 4
    """The attention heads of each block. They must divide `size`."""
    context: PositiveInt = 64
    """`--encoder transformer` makes it cover the longest episode, up to `--sequence-length`."""

    @model_validator(mode="after")
    def _heads_divide_size(self) -> Self:
        if self.size % self.heads:
            raise OptionError(
                f"A transformer's size, {self.size}, must be a multiple of its {self.heads} heads. "
                "Change the last of --hidden, or --set encoder.heads."
            )
        return self

    @property
    def state_specs(self) -> Specs:
        names = [f"{part}{block}" for part in ("keys", "values") for block in range(self.blocks)]
        cached = dict.fromkeys(names, TensorSpec((self.context, self.size)))
        return MappingProxyType({"filled": TensorSpec((self.context,)), **cached})

    def attention_bias(self, steps: int) -> Column:
        """What is added to attention's logits, of shape (heads, steps, context + steps)."""
        distance = np.arange(steps)[:, None] - np.arange(-self.context, steps)
        slopes = 2.0 ** (-8 * np.arange(1, self.heads + 1) / self.heads)
        visible = (distance >= 0) & (distance <= self.context)
        return np.where(visible, -slopes[:, None, None] * distance, -np.inf).astype(np.float32)


class ActorCriticConfig(ModelConfig):
    """Gives an `actor` and a `critic` latent, from one encoder or from one each.

    Separate encoders' states are named `actor.<name>` and `critic.<name>`.
    """

    encoder: AnyEncoder
    """The config of the encoder, or of both."""
    shared: bool = False
    """Use one encoder for both."""
    inference_only: bool = False
    """Leave out the critic."""

    @property
    def roles(self) -> tuple[str, ...]:
        """The names of the latents that it gives."""
        return ("actor",) if self.inference_only else ("actor", "critic")

    @property
    def input_specs(self) -> Specs:
        return self.encoder.input_specs

    @property
    def output_specs(self) -> Specs:
        return MappingProxyType(dict.fromkeys(self.roles, TensorSpec((self.encoder.latent,))))

    @property
    def state_specs(self) -> Specs:
        own = self.encoder.state_specs
        if self.shared:
            return own
        return MappingProxyType({f"{r}.{name}": own[name] for r in self.roles for name in own})
