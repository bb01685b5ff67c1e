"""How to read logs. Each field is a flag, a key under `[logs]` and an argument of `read`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from backtrail.spec.base import Frozen
from backtrail.spec.option_types import ByLabel, Duration, Names, Numbers, Pairs
from backtrail.spec.spaces import Scalar
from backtrail.spec.units import join_pairs, split_commas


class ReadOptions(Frozen):
    """Roles and reading options.

    A policy remembers them, but for storage options and what is true of one log alone: the query,
    stated chances and `propensity_of`. `Logs.options` never holds those, nor the path of the action
    table, since logs and policies keep the table itself.
    """

    episode: Names = Field((), description="Column(s) whose value names the episode or user.")
    time: str | None = Field(None, description="Column that orders an episode's rows.")
    action: Names = Field((), description="Column(s) with the action taken.")
    reward: str | None = Field(None, description="Column with the reward that followed.")
    terminated: str | None = Field(None, description="Flag: nothing follows this row.")
    truncated: str | None = Field(None, description="Flag: the episode was cut off here.")
    propensity: Annotated[str | None, BeforeValidator(join_pairs)] = Field(
        None,
        description="Column with the probability of the action taken; or the probabilities of a "
        "randomised log, as uniform or a=0.2,b=0.8.",
    )
    propensity_of: Scalar | None = Field(
        None,
        description="With two actions: the label whose probability the propensity column holds.",
    )
    log_propensity: str | None = Field(
        None, description="Column with the natural logarithm of that probability."
    )
    features: Names = Field((), description="Feature columns. Default: all without a role.")
    ignore: Names = Field((), description="Columns that are not features.")
    allowed: str | None = Field(
        None,
        description="Column with the actions that were on offer: a list of labels, or a flag for "
        "each label.",
    )
    agent: str | None = Field(None, description="Column that names the acting agent.")
    next_features: Names = Field((), description="Next-observation column(s), one per feature.")
    next_allowed: str | None = Field(None, description="Allowed actions at the next observation.")
    extras: Names = Field(
        (), description="Columns to keep beside the episodes for your own use. No policy sees them."
    )
    categories: Names = Field((), description="Numeric features that are really categories.")
    numbers: Names = Field((), description="Text features that are really numbers.")
    step_type: str | None = Field(
        None,
        description="For logs of timesteps, as TF-Agents writes them: the column that holds 0 "
        "(first), 1 (middle) or 2 (last). Each row's reward then belongs to the row "
        "before.",
    )
    discount: str | None = Field(
        None,
        description="Column with a number in 0..1 that multiplies gamma for the step after each "
        "row.",
    )
    cost: str | None = Field(None, description="Column with a cost that counts against the action.")
    action_cost: ByLabel = Field({}, description="Like --cost, by label: a=0,b=0.05.")
    outcomes: Names = Field((), description="Further results to estimate. Never features.")
    weight: str | None = Field(None, description="Column with how many rows each row stands for.")
    minimise: bool = Field(False, description="A lower reward is better.")
    missing_reward: Literal["zero", "unknown"] | None = Field(
        None, description="An empty reward is zero, or unknown (it was not observed)."
    )
    action_table: str | None = Field(
        None,
        description="A table with one row per action, keyed by the action's column name. Its other "
        "columns describe the action.",
    )
    rewards: Names = Field((), description="A second table of outcomes, which holds the reward.")
    decision_id: str | None = Field(None, description="Column that joins outcomes to decisions.")
    reward_time: str | None = Field(None, description="The outcomes' time column, if named apart.")
    reward_window: Duration | None = Field(
        None, description="Credit an outcome to the latest decision within this time, such as 7d."
    )

    query: str | None = Field(
        None, description="SQL that selects the rows from a database URL.", exclude=True, repr=False
    )
    format: str | None = Field(
        None,
        description="The format, such as csv, parquet, jsonl or vw. Default: detected from each "
        "file's content.",
    )
    ends: Literal["auto", "terminated", "truncated", "open"] = Field(
        "auto",
        description="What an episode's last row means when it has no end flag: terminated (nothing "
        "follows), truncated (it was cut off) or open (it goes on). auto takes open if "
        "the log has end flags, next observations or --idle, and else terminated.",
    )
    idle: Duration | None = Field(None, description="Silence that ends an episode, such as 14d.")
    time_limit: PositiveInt | None = Field(
        None, description="Read an end flag at this step as truncated."
    )
    ignore_final_observation: bool = Field(
        False, description="Do not read final observations, nor bootstrap from them."
    )
    action_kind: Literal["discrete", "continuous"] | None = Field(
        None,
        description="discrete (a choice among labels) or continuous (an amount). Default: "
        "continuous for fractions, and for over 100 different whole numbers.",
    )
    actions: Annotated[tuple[Scalar, ...], BeforeValidator(split_commas)] = Field(
        (), description="All action labels, logged or not: a,b,c."
    )
    action_bounds: Numbers = Field((), description="True bounds of continuous actions: LOW,HIGH.")
    normalized_actions: Numbers = Field(
        (), description="Map actions logged in -1..1 onto LOW,HIGH."
    )
    gamma_per: Duration | None = Field(None, description="Apply gamma once per this much time.")
    read_option: Pairs = Field(
        {},
        description="How a file is written, where that is not detected rightly: for example "
        "delimiter=tab, encoding=cp1251, decimal=comma or sheet=2.",
    )
    storage_option: Pairs = Field(
        {}, description="KEY=VALUE for the file system. Never saved.", exclude=True, repr=False
    )
