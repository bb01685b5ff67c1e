"""What every model's config shares. Configs are frozen, serialisable and free of any framework."""

from collections.abc import Callable
from importlib import import_module
from types import MappingProxyType
from typing import Any, Literal

from pydantic import Field, PositiveInt

from backtrail.models.specs import Specs
from backtrail.spec import Frozen, OptionError, import_extra, suggest

Builder = Callable[["ModelConfig", int], Any]


def _build_jax(config: "ModelConfig", seed: int) -> Any:
    return import_module("backtrail.models.jax_build").build(config, seed)


def _build_torch(config: "ModelConfig", seed: int) -> Any:
    import_extra("torch", "torch")
    return import_module("backtrail.models.torch_build").build(config, seed)


_FRAMEWORKS: dict[str, Builder] = {"jax": _build_jax, "torch": _build_torch}


def register_framework(name: str, build: Builder) -> None:
    """Let configs be built in another framework.

    Args:
        name: What `ModelConfig.build` is then given.
        build: A function from a config and a seed to a model.
    """
    _FRAMEWORKS[name] = build


class ModelConfig(Frozen):
    """Says what a model is. `build` makes one, with fresh weights."""

    @property
    def input_specs(self) -> Specs:
        """The shape and type of each input, by name."""
        raise NotImplementedError

    @property
    def output_specs(self) -> Specs:
        raise NotImplementedError

    @property
    def state_specs(self) -> Specs:
        """What the model carries from step to step. It starts as zeros."""
        return MappingProxyType({})

    @property
    def recurrent(self) -> bool:
        """Whether the model carries a state from step to step."""
        return bool(self.state_specs)

    def build(self, framework: str = "jax", seed: int = 0) -> Any:
        """Make the model, with fresh weights.

        Args:
            framework: "jax", "torch", or one that was registered.
            seed: Fixes the weights.
        """
        if framework not in _FRAMEWORKS:
            hint = suggest(framework, _FRAMEWORKS, "frameworks")
            raise OptionError(f"Unknown framework {framework!r}. {hint}")
        return _FRAMEWORKS[framework](self, seed)


class Layers(Frozen):
    """Hidden layers, each a linear map, then layer norm if asked, the activation and dropout."""

    hidden: tuple[PositiveInt, ...] = (256, 256)
    """The width of each layer."""
    activation: Literal["relu", "tanh", "silu", "elu"] = "relu"
    """The function after each layer."""
    layer_norm: bool = False
    """Normalise each layer's outputs before the activation."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The share of outputs that are zeroed at random in training."""

    def width(self, inputs: int) -> int:
        """The size of what these layers give.

        Args:
            inputs: The size of what they are given.
        """
        return self.hidden[-1] if self.hidden else inputs
