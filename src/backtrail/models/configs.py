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
    """Make `config.build(name)` return `build(config, seed)`."""
    _FRAMEWORKS[name] = build


class ModelConfig(Frozen):
    """Says what a model is. `build` makes one, with fresh weights."""

    @property
    def input_specs(self) -> Specs:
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
        return bool(self.state_specs)

    def build(self, framework: str = "jax", seed: int = 0) -> Any:
        if framework not in _FRAMEWORKS:
            hint = suggest(framework, _FRAMEWORKS, "frameworks")
            raise OptionError(f"Unknown framework {framework!r}. {hint}")
        return _FRAMEWORKS[framework](self, seed)


class Layers(Frozen):
    """Hidden layers, each a linear map, then layer norm if asked, the activation and dropout."""

    hidden: tuple[PositiveInt, ...] = (256, 256)
    activation: Literal["relu", "tanh", "silu", "elu"] = "relu"
    layer_norm: bool = False
    dropout: float = Field(0.0, ge=0, lt=1)

    def width(self, inputs: int) -> int:
        return self.hidden[-1] if self.hidden else inputs
