"""From a user's options to an algorithm, a sampler and a model, with defaults that fit the log."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from backtrail.algorithms import Algorithm, Task
from backtrail.algorithms.optimising import Optimiser, with_optimiser
from backtrail.algorithms.registry import check_fit, find_algorithm
from backtrail.coding import Coding
from backtrail.models import CombinerConfig, EncoderConfig, Layers, MLPConfig, ModelSpec
from backtrail.models.encoder_configs import RecurrentConfig, TransformerConfig
from backtrail.models.encoder_registry import ENCODERS
from backtrail.replay.samplers import SAMPLERS, Sampler, check_pure
from backtrail.spec import Actions, Frozen, OptionError, TrainOptions, suggest
from backtrail.training.defaults import default_hidden
from backtrail.training.statistics import LogStatistics


class CommonSettings(Frozen):
    """The keys of `--set` that every algorithm takes."""

    activation: Literal["relu", "tanh", "silu", "elu"] = "relu"
    """The function after each hidden layer."""
    layer_norm: bool = False
    """Normalise each hidden layer's outputs."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The share of hidden units that are zeroed at random in training."""
    embedding: PositiveInt = 8
    """The length of each category's learned vector."""
    shared: bool = False
    """Give actor and critic one encoder, which the critic's loss trains."""
    burn_in: NonNegativeInt | None = None
    """Steps that only warm up the memory where a long episode is cut; by default a quarter."""
    averaging: PositiveInt = 200
    """The saved weights are a moving average over about this many updates."""
    held_out: float = Field(0.05, ge=0, le=0.5)
    """The share of episodes that are set aside to measure the loss on."""
    reward_scale: float | None = Field(None, gt=0)
    """What rewards are divided by. By default, their spread."""
    block_rows: PositiveInt | None = None
    """Stream the logs in shuffled blocks of this many rows."""
    refresh_every: PositiveInt = 1000
    """The most updates between runs of a transform that needs the current policy."""
    early_stopping: bool = False
    """Keep the weights with the lowest held-out loss. On by default over short horizons."""
    best_episodes: float = Field(1.0, gt=0, le=1)
    """Learn only from the best episodes, which hold this share of the rows."""
    env_episodes: PositiveInt = 10
    """The episodes that each check in `--env` plays."""
    env_rescale: bool = False
    """In `--env`, map actions in -1..1 onto the environment's bounds."""


@dataclass(frozen=True)
class Settings:
    algorithm: Algorithm
    optimiser: Optimiser
    sampler: Sampler
    common: CommonSettings
    encoder: EncoderConfig | None
    """The user's own, in place of a name."""
    encoder_fields: Mapping[str, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        """These values for the keys that the user has not set."""

        def filled(owner: Any) -> Any:
            unset = type(owner).model_fields.keys() - owner.model_fields_set
            return owner.replace(**{key: defaults[key] for key in unset & defaults.keys()})

        owners = {
            name: filled(getattr(self, name)) for name in ("algorithm", "optimiser", "common")
        }
        return replace(self, **owners, defaults=defaults)

    def in_effect(self) -> dict[str, Any]:
        """The defaults that a later run goes on with."""
        in_effect = dict(self.defaults)
        for owner in (self.algorithm, self.optimiser):
            in_effect |= owner.model_dump(mode="json", exclude_unset=True)
        return in_effect

    def first_state(self, task: Task, seed: int) -> Any:
        return with_optimiser(self.algorithm.init(task, seed), self.optimiser)


def resolve_settings(
    options: TrainOptions,
    actions: Actions,
    algorithm: Algorithm | None = None,
    sampler: Sampler | None = None,
    encoder: EncoderConfig | None = None,
) -> Settings:
    """Hand each `--set` key to its owner. `sampler.KEY` and `encoder.KEY` name theirs outright."""
    if sampler is None and options.sampler not in SAMPLERS:
        hint = suggest(options.sampler, ["uniform", "prioritised"], "samplers")
        raise OptionError(f"There is no sampler {options.sampler!r}. {hint}")
    sampler = sampler or SAMPLERS[options.sampler]()
    algorithm = algorithm or find_algorithm(options.algorithm, actions)()
    check_fit(type(algorithm), actions)
    owners: dict[str, Any] = {
        "algorithm": algorithm,
        "optimiser": Optimiser(),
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
    parts = {name: owner.replace(**given[name]) for name, owner in owners.items()}
    check_pure(parts["sampler"])
    return Settings(**parts, encoder=encoder, encoder_fields=given["encoder"])


def make_task(
    coding: Coding,
    options: TrainOptions,
    settings: Settings,
    log: LogStatistics,
) -> Task:
    """With `mlp`, the hidden layers are the heads'. With memory, they are split around the cell."""
    common, encoder = settings.common, settings.encoder
    inputs = ModelSpec.of(coding, options.frames, options.previous_action, options.previous_reward)
    combiner = CombinerConfig(inputs=inputs, embedding=common.embedding)
    usual = default_hidden(combiner.latent, coding.actions, log.rows)
    hidden = options.hidden or settings.defaults.get("hidden", usual)
    style = {name: getattr(common, name) for name in ("activation", "layer_norm", "dropout")}
    layers = Layers.parse(style | {"hidden": hidden})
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
            shape = {"tokenizer": tokenizer, "size": hidden[-1]}
            if isinstance(encoder, TransformerConfig):
                shape["context"] = min(
                    2 ** math.ceil(math.log2(log.longest)), options.sequence_length
                )
            encoder = encoder.replace(**shape | dict(settings.encoder_fields))
            layers = layers.replace(hidden=hidden[-1:])
    encoder = encoder.replace(**settings.encoder_fields)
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
