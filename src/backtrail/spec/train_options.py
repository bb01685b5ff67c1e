"""How to train. Each field is a flag, a key under `[training]` and an argument of `train`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from backtrail.spec.base import Frozen
from backtrail.spec.option_types import Duration, Pairs, Size
from backtrail.spec.units import split_commas


def _as_tuple(value: object) -> object:
    return (value,) if isinstance(value, str) else value


class TrainOptions(Frozen):
    """Everything about a training run that can be written in a file."""

    algorithm: str = Field(
        "auto",
        description="auto; constant, linear, trees or rules; or a network: bc, marwil, dqn, cql, "
        "bcq, iql, td3, td3bc or rebrac.",
    )
    limit: Annotated[tuple[str, ...], BeforeValidator(_as_tuple)] = Field(
        (),
        description="A limit to keep, as NAME<=X or NAME>=X. NAME is an outcome, cost or share:LABEL. "
        "X is a number, logged, or such as logged+0.01. Repeatable.",
        json_schema_extra={"repeatable": True},
    )
    holdout: float | None = Field(
        None, gt=0, lt=1, description="Leave this share of users out, and judge the policy on them."
    )
    effect_steps: NonNegativeInt | None = Field(
        None,
        description="Your word that no action has an effect after this many steps, beyond what the "
        "features show. It narrows the verdict's interval for long episodes.",
    )
    env: str | None = Field(
        None, description="Choose candidates and checkpoints by rollouts in this Gymnasium id."
    )
    updates: NonNegativeInt | None = Field(
        None, description="A network's gradient updates. Default: by the size of the log."
    )
    batch_size: PositiveInt = Field(256, description="Rows in each of a network's updates.")
    hidden: Annotated[tuple[PositiveInt, ...], BeforeValidator(split_commas)] | None = Field(
        None, description="Layer widths, such as 256,256. Default: by the log.", min_length=1
    )
    encoder: str = Field(
        "mlp", description="mlp; or gru, lstm or transformer for a policy with memory."
    )
    frames: PositiveInt = Field(1, description="Let the policy see this many latest rows.")
    previous_action: bool = Field(False, description="Let the policy see its last action.")
    previous_reward: bool = Field(False, description="Let the policy see its last reward.")
    sequence_length: PositiveInt = Field(
        256, description="With memory: episodes longer than this are cut, with burn-in."
    )
    gamma: float = Field(
        0.99,
        ge=0,
        le=1,
        description="Discount per step: how much the next step's reward counts beside this one's. "
        "0 counts only each decision's own reward.",
    )
    n_step: PositiveInt = Field(
        1,
        description="For networks: how many logged rewards are summed before an estimate of the "
        "rest takes over.",
    )
    sampler: str = Field(
        "uniform",
        description="How a network draws its rows: uniform, or prioritised for those it fits worst.",
    )
    seed: int = Field(0, ge=0, lt=2**32, description="Fixes every source of chance.")
    set: Pairs = Field({}, description="KEY=VALUE for the algorithm, model or sampler.")
    sample: bool = Field(False, description="Draw each action, in place of taking the best.")
    explore: float = Field(
        0.0,
        ge=0,
        le=1,
        description="Share of decisions that the policy makes at random, so that its own logs can be "
        "learned from and judged.",
    )
    policy_of: Pairs = Field({}, description="AGENT=NAME: the policy that an agent uses.")
    budget: Duration | None = Field(
        None, description="Time that auto may take, such as 5m. For money, see --limit."
    )
    log_every: PositiveInt = Field(1000, description="Updates between progress reports.")
    checkpoint_every: Duration = Field("60s", description="Time between checkpoints.")
    memory: Size | None = Field(None, description="Cap on the data held in memory, such as 1GB.")
    hold: Literal["auto", "nothing", "raw", "transformed"] = Field(
        "auto",
        description="What stays in memory while a network trains: nothing, the raw episodes, or the "
        "transformed ones. The rest is read again as needed. auto goes by --memory.",
    )
    devices: PositiveInt = Field(1, description="Devices of this machine that share each batch.")
    ray: str | None = Field(None, description="Run on the Ray cluster at ADDRESS, or 'local'.")
    workers: PositiveInt | None = Field(None, description="Workers on that cluster.")
    transform_workers: PositiveInt | None = Field(
        None, description="Actors that run transforms on that cluster. Default: one per worker."
    )
