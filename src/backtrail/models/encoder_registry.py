"""The base of encoders' configs, and the names by which saved policies find them."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    BeforeValidator,
    SerializeAsAny,
)

from backtrail.episodes import View
from backtrail.models.configs import ModelConfig
from backtrail.models.specs import ModelSpec, Specs, TensorSpec
from backtrail.spec import OptionError, PolicyError


class EncoderConfig(ModelConfig):
    """The base of encoders' configs.

    One of your own gives `kind` a default, defines `latent` and `build_jax(key)`, and is
    decorated with `register_encoder`.
    """

    kind: str
    """The name that `--encoder` and saved policies know this class by."""
    inputs: ModelSpec = ModelSpec()
    """Training fills in the sizes, and keeps the views that are asked for here."""

    @property
    def latent(self) -> int:
        """The size of the output."""
        raise NotImplementedError

    @property
    def input_specs(self) -> Specs:
        return self.inputs.tensors

    @property
    def output_specs(self) -> Specs:
        return MappingProxyType({"latent": TensorSpec((self.latent,))})

    @property
    def views(self) -> Mapping[str, View]:
        """The column and the steps that each input is taken from."""
        return self.inputs.views

    def reading(self, inputs: ModelSpec) -> Self:
        """This encoder over other inputs.

        Args:
            inputs: Their sizes and views.
        """
        return self.model_copy(update={"inputs": inputs})

    def build_jax(self, key: Any) -> Any:
        """Make the `Encoder`. A config of your own defines this.

        Args:
            key: A JAX random key for the first weights.
        """
        raise OptionError(f"The encoder {self.kind!r} has no build for JAX; define build_jax.")


ENCODERS: dict[str, type[EncoderConfig]] = {}
_Config = TypeVar("_Config", bound=EncoderConfig)


def register_encoder(config: type[_Config]) -> type[_Config]:
    """Make a class known by its `kind`, to `--encoder` and to policies that are loaded.

    Args:
        config: A subclass of `EncoderConfig`. It is returned, so this works as a decorator.
    """
    kind = config.model_fields["kind"].default
    if not isinstance(kind, str):
        raise OptionError(f"{config.__name__} needs a name of its own: kind: str = 'NAME'.")
    ENCODERS[kind] = config
    return config


def _registered(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    if (kind := str(value.get("kind"))) not in ENCODERS:
        raise PolicyError(
            f"The encoder {kind!r} is not registered. Import the module that defines it first: "
            "loading never imports code by itself."
        )
    return ENCODERS[kind].model_validate(value)


AnyEncoder = Annotated[SerializeAsAny[EncoderConfig], BeforeValidator(_registered)]
