"""`read`, with every keyword written out for editors and `help`."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal

import numpy as np

from backtrail.logs.log import Logs
from backtrail.logs.reading import make_request, read_request
from backtrail.spec import LogSpec

Columns = str | Sequence[str]
Duration = str | float | timedelta


def read(
    source: Any,
    *,
    episode: Columns | None = None,
    time: str | None = None,
    action: Columns | None = None,
    reward: str | None = None,
    terminated: str | None = None,
    truncated: str | None = None,
    propensity: str | Mapping[Any, float] | None = None,
    propensity_of: str | float | None = None,
    log_propensity: str | None = None,
    features: Columns | None = None,
    ignore: Columns | None = None,
    allowed: str | None = None,
    agent: str | None = None,
    next_features: Columns | None = None,
    next_allowed: str | None = None,
    extras: Columns | None = None,
    categories: Columns | None = None,
    numbers: Columns | None = None,
    step_type: str | None = None,
    discount: str | None = None,
    cost: str | None = None,
    action_cost: str | Mapping[Any, float] | None = None,
    outcomes: Columns | None = None,
    weight: str | None = None,
    minimise: bool | None = None,
    missing_reward: Literal["zero", "unknown"] | None = None,
    action_table: Any = None,
    rewards: Any = None,
    decision_id: str | None = None,
    reward_time: str | None = None,
    reward_window: Duration | None = None,
    query: str | None = None,
    format: str | None = None,
    ends: Literal["auto", "terminated", "truncated", "open"] | None = None,
    idle: Duration | None = None,
    time_limit: int | None = None,
    ignore_final_observation: bool | None = None,
    action_kind: Literal["discrete", "continuous"] | None = None,
    actions: str | Sequence[Any] | None = None,
    action_bounds: str | Sequence[float] | None = None,
    normalized_actions: str | Sequence[float] | None = None,
    gamma_per: Duration | None = None,
    read_option: Mapping[str, Any] | None = None,
    storage_option: Mapping[str, Any] | None = None,
    spec: LogSpec | None = None,
    memory: str | int | None = None,
    filesystem: Any = None,
    observation_space: Any = None,
    action_space: Any = None,
    now: datetime | np.datetime64 | None = None,
    **options: Any,
) -> Logs:
    """Read logged decisions, and put them in order as episodes.

    The column roles and reading options have the names of the flags of `backtrail inspect`.
    `action_table` and `rewards` also take a table that is in memory.

    Args:
        source: A file, folder, glob or URL, or a list of them; a pandas or Polars frame; an Arrow
            table or stream; a dict of arrays; or `Logs` to join or to read with other options.
        spec: A policy's `spec`, so that features and actions get the kinds that it expects.
        memory: How much memory reading may take, such as `"1GB"`. Larger logs are kept on disk.
        filesystem: A PyArrow or fsspec file system on which the paths lie.
        observation_space: A Gymnasium space that the features must fit.
        action_space: A Gymnasium space that the actions must fit.
        now: The time up to which `idle` and `reward_window` count. Default: the latest in the logs.
        **options: `storage_options` and `read_options`, as other spellings of their singulars.

    Example:
        ```python
        import backtrail as bt

        logs = bt.read("decisions.csv", episode="user", time="sent_at", action="offer", reward="spend")
        print(logs.rows, logs.episodes, logs.spec.actions.labels)
        ```
    """
    given = {k: v for k, v in locals().items() if k not in ("source", "memory", "options")}
    return read_request(source, make_request(**given, **options), memory)
