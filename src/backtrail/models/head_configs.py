"""Configs of heads, which map a latent to outputs, and of the actor that joins the two."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Literal

from pydantic import Field

from backtrail.episodes import View
from backtrail.models.configs import Layers, ModelConfig
from backtrail.models.encoder_registry import AnyEncoder
from backtrail.models.specs import Specs, TensorSpec

FORBIDDEN = -1e30
"""The score of an action that is not allowed. It is finite, so that 0 times it is 0."""
LOG_STD_RANGE = (-5.0, 1.0)


class HeadConfig(ModelConfig):
    latent: int
    """The size of the input."""
    layers: Layers = Layers()
    """The hidden layers before the output."""

    @property
    def input_specs(self) -> Specs:
        return MappingProxyType({"latent": TensorSpec((self.latent,))})


class ValueHeadConfig(HeadConfig):
    """Plain numbers: a state's value, or one per action."""

    kind: Literal["value"] = "value"
    """The name of this class in saved policies."""
    size: int = 1
    """The number of values."""

    @property
    def output_specs(self) -> Specs:
        return MappingProxyType({"values": TensorSpec((self.size,))})


class ScoreHeadConfig(HeadConfig):
    """One score per label: logits or Q-values."""

    kind: Literal["scores"] = "scores"
    """The name of this class in saved policies."""
    size: int
    """The number of labels."""
    duelling: bool = False
    """Scores are a state's value plus each action's advantage less the largest."""
    threshold: float | None = None
    """Clone the log in a second network, and forbid what is less likely than this share of its best."""

    @property
    def output_specs(self) -> Specs:
        return MappingProxyType({"scores": TensorSpec((self.size,))})


class GaussianHeadConfig(HeadConfig):
    """A mean within -1..1 and a spread, and logits for any discrete parts beside them."""

    kind: Literal["gaussian"] = "gaussian"
    """The name of this class in saved policies."""
    size: int
    """The number of continuous entries in an action."""
    squashed: bool = False
    """Learn tanh of a Gaussian whose spread depends on the state. Its outputs are the nearest plain one."""
    labels: tuple[int, ...] = ()
    """The number of labels of each discrete part. `scores` holds their logits in turn."""

    @property
    def output_specs(self) -> Specs:
        specs = dict.fromkeys(("mean", "log_std"), TensorSpec((self.size,)))
        scores = {"scores": TensorSpec((sum(self.labels),))} if self.labels else {}
        return MappingProxyType(specs | scores)


class ActorConfig(ModelConfig):
    """All that a policy needs in order to act: the actor's encoder, without a critic, and a head."""

    encoder: AnyEncoder
    """Maps the inputs to a latent."""
    head: Annotated[ScoreHeadConfig | GaussianHeadConfig, Field(discriminator="kind")]
    """Maps the latent to scores, or to a mean and a spread."""

    @property
    def views(self) -> Mapping[str, View]:
        """The column and the steps that each input is taken from."""
        return self.encoder.views

    @property
    def input_specs(self) -> Specs:
        return self.encoder.input_specs

    @property
    def output_specs(self) -> Specs:
        return self.head.output_specs

    @property
    def state_specs(self) -> Specs:
        return self.encoder.state_specs
