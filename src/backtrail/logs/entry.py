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
    """Read files, folders, globs or URLs; a frame, an Arrow table or stream; or a dict of arrays.

    The roles and reading options are named as the flags are: see `backtrail inspect --help`.
    Gymnasium spaces, if given, are checked against the logs. `spec` gives features and actions the
    kinds that a policy expects. `now` is the time up to which `idle` and `reward_window` count, by
    default the latest in the logs. Logs that would take more than `memory` are kept on disk.
    """
    given = {k: v for k, v in locals().items() if k not in ("source", "memory", "options")}
    return read_request(source, make_request(**given, **options), memory)
