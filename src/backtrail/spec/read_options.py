"""How to read logs. Each field is a flag, a key under `[logs]` and an argument of `read`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from backtrail.spec.base import Frozen
from backtrail.spec.option_types import Duration, Names, Numbers, Pairs
from backtrail.spec.spaces import Scalar
from backtrail.spec.units import split_commas


class ReadOptions(Frozen):
    """Roles and reading options. A policy remembers them, all but the storage options."""

    episode: Names = Field((), description="Column(s) whose value names the episode or user.")
    time: str | None = Field(None, description="Column that orders an episode's rows.")
    action: Names = Field((), description="Column(s) with the action taken.")
    reward: str | None = Field(None, description="Column with the reward that followed.")
    terminated: str | None = Field(None, description="Flag: nothing follows this row.")
    truncated: str | None = Field(None, description="Flag: the episode was cut off here.")
    propensity: str | None = Field(None, description="Probability of the action taken.")
    log_propensity: str | None = Field(None, description="Natural log of that probability.")
    features: Names = Field((), description="Feature columns. Default: all without a role.")
    ignore: Names = Field((), description="Columns that are not features.")
    allowed: str | None = Field(None, description="Allowed actions, as a list or a mask.")
    agent: str | None = Field(None, description="Column that names the acting agent.")
    next_features: Names = Field((), description="Next-observation column(s), one per feature.")
    next_allowed: str | None = Field(None, description="Allowed actions at the next observation.")
    extras: Names = Field((), description="Columns to carry along that are not features.")
    categories: Names = Field((), description="Numeric features that are really categories.")
    numbers: Names = Field((), description="Text features that are really numbers.")
    step_type: str | None = Field(
        None, description="0 first, 1 middle, 2 last: rewards arrive with the next observation."
    )
    discount: str | None = Field(None, description="Logged factor on gamma for each step.")
    cost: str | None = Field(None, description="Column to subtract from the reward.")
    rewards: Names = Field((), description="A second table of outcomes, which holds the reward.")
    decision_id: str | None = Field(None, description="Column that joins outcomes to decisions.")
    reward_time: str | None = Field(None, description="The outcomes' time column, if named apart.")
    reward_window: Duration | None = Field(
        None, description="Credit an outcome to the latest decision within this time, such as 7d."
    )

    format: str | None = Field(None, description="The log's format. Default: detected.")
    ends: Literal["auto", "terminated", "truncated", "open"] = Field(
        "auto", description="What an episode's last row is when it has no flag."
    )
    idle: Duration | None = Field(None, description="Silence that ends an episode, such as 14d.")
    time_limit: PositiveInt | None = Field(
        None, description="Read an end flag at this step as truncated."
    )
    ignore_final_observation: bool = Field(
        False, description="Do not read final observations, nor bootstrap from them."
    )
    action_kind: Literal["discrete", "continuous"] | None = Field(
        None, description="Override the kind of action."
    )
    actions: Annotated[tuple[Scalar, ...], BeforeValidator(split_commas)] = Field(
        (), description="All action labels, logged or not: a,b,c."
    )
    action_bounds: Numbers = Field((), description="True bounds of continuous actions: LOW,HIGH.")
    normalized_actions: Numbers = Field(
        (), description="Map actions logged in -1..1 onto LOW,HIGH."
    )
    gamma_per: Duration | None = Field(None, description="Apply gamma once per this much time.")
    read_option: Pairs = Field({}, description="KEY=VALUE for the table reader.")
    storage_option: Pairs = Field(
        {}, description="KEY=VALUE for the file system. Never saved.", exclude=True, repr=False
    )
