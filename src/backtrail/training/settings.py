"""From a user's options to an algorithm, a sampler and a model, with defaults that fit the log."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from backtrail.algorithms import Algorithm, Task
from backtrail.algorithms.registry import check_fit, find_algorithm
from backtrail.coding import Coding
from backtrail.models import CombinerConfig, EncoderConfig, Layers, MLPConfig, ModelSpec
from backtrail.models.encoder_configs import ENCODERS, RecurrentConfig
from backtrail.replay.samplers import SAMPLERS, Sampler
from backtrail.spec import Actions, Frozen, OptionError, TrainOptions, suggest


class CommonSettings(Frozen):
    """The keys of `--set` that every algorithm takes."""

    activation: Literal["relu", "tanh", "silu", "elu"] = "relu"
    layer_norm: bool = False
    dropout: float = Field(0.0, ge=0, lt=1)
    embedding: PositiveInt = 8
    shared: bool = False
    burn_in: NonNegativeInt | None = None
    averaging: PositiveInt = 200
    held_out: float = Field(0.05, ge=0, le=0.5)
    reward_scale: float | None = Field(None, gt=0)
    block_rows: PositiveInt | None = None
    refresh_every: PositiveInt = 1000


@dataclass(frozen=True)
class Settings:
    algorithm: Algorithm
    sampler: Sampler
    common: CommonSettings
    encoder: Mapping[str, Any]


def resolve_settings(
    options: TrainOptions, actions: Actions, algorithm: Algorithm | None, sampler: Sampler | None
) -> Settings:
    """Hand each `--set` key to its owner. `sampler.KEY` and `encoder.KEY` name theirs outright."""
    if sampler is None and options.sampler not in SAMPLERS:
        hint = suggest(options.sampler, ["uniform", "prioritised"], "samplers")
        raise OptionError(f"There is no sampler {options.sampler!r}. {hint}")
    sampler = sampler or SAMPLERS[options.sampler]()
    algorithm = algorithm or find_algorithm(options.algorithm, actions)()
    check_fit(type(algorithm), actions)
    owners: dict[str, Frozen] = {
        "algorithm": algorithm,
        "common": CommonSettings(),
        "sampler": sampler,
    }
    known = {name: [*type(owner).model_fields, *owner.renamed] for name, owner in owners.items()}
    given: dict[str, dict[str, Any]] = {name: {} for name in [*owners, "encoder"]}
    for spelling, value in options.set.items():
        prefix, _, key = spelling.replace("-", "_").rpartition(".")
        owner = prefix or next((name for name in known if key in known[name]), "")
        if owner not in given:
            hint = suggest(key, [key for keys in known.values() for key in keys], "settings")
            raise OptionError(f"{algorithm.name} has no setting {spelling!r}. {hint}")
        given[owner][key] = None if value == "none" else value
    return Settings(
        algorithm.replace(**given["algorithm"]),
        sampler.replace(**given["sampler"]),
        CommonSettings.parse(given["common"]),
        given["encoder"],
    )


def make_task(
    coding: Coding,
    options: TrainOptions,
    settings: Settings,
    encoder: EncoderConfig | None,
    rows: int,
) -> Task:
    """With `mlp`, the hidden layers are the heads'. With memory, they are split around the cell."""
    common = settings.common
    inputs = ModelSpec.of(coding, options.frames, options.previous_action, options.previous_reward)
    combiner = CombinerConfig(inputs=inputs, embedding=common.embedding)
    hidden = options.hidden or default_hidden(combiner.latent, coding.actions, rows)
    shape = {name: getattr(common, name) for name in ("activation", "layer_norm", "dropout")}
    layers = Layers.parse(shape | {"hidden": hidden})
    if encoder is None and options.encoder not in ENCODERS:
        names = [name for name in ENCODERS if name not in ("combiner", "embedding")]
        raise OptionError(
            f"There is no encoder {options.encoder!r}. {suggest(options.encoder, names, 'encoders')}"
        )
    if encoder is None and options.encoder == "mlp":
        encoder = combiner
    elif encoder is None:
        encoder = ENCODERS[options.encoder].parse({})
        if isinstance(encoder, RecurrentConfig):
            before = layers.replace(hidden=hidden[:-1] or hidden)
            tokenizer = MLPConfig(tokenizer=combiner, layers=before)
            encoder = encoder.replace(tokenizer=tokenizer, size=hidden[-1])
            layers = layers.replace(hidden=hidden[-1:])
    encoder = encoder.replace(**settings.encoder)
    return Task(bind(encoder, coding, inputs), layers, coding.actions, common.shared)


def bind(encoder: EncoderConfig, coding: Coding, also: ModelSpec | None = None) -> EncoderConfig:
    """The encoder over this coding's columns, with the views that it or `also` asks for."""
    own, also = encoder.inputs, also or encoder.inputs
    return encoder.reading(
        ModelSpec.of(
            coding,
            max(own.frames, also.frames),
            own.previous_action or also.previous_action,
            own.previous_reward or also.previous_reward,
        )
    )


def default_hidden(inputs: int, actions: Actions, rows: int) -> tuple[int, int]:
    """Wide layers cost up to sixteen times as much, and pay only with many inputs and many rows."""
    width = inputs + (actions.size if actions.kind != "discrete" else 0)
    if width > 24 and rows >= 100_000:
        return (256, 256)
    return (128, 128) if width > 24 else (64, 64)


def default_updates(rows: int, horizon: float, recurrent: bool) -> int:
    """Enough to see each row some 20 times, and for values to travel along the horizon.

    A target network that moves 1% per update carries them about one step in 100 updates.
    """
    updates = max(rows / 12, 100 * horizon)
    most = 10_000 if recurrent else 50_000
    return int(round(min(max(updates, 3_000), most), -3))
