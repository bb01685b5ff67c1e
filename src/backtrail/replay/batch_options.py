"""The options of `batches` and of the replay buffer, checked where they enter."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from backtrail.spec import Frozen
from backtrail.spec.option_types import Pairs


class BatchOptions(Frozen):
    size: PositiveInt = 256
    sequence_length: PositiveInt | None = None
    n_step: PositiveInt = 1
    gamma: float = Field(0.99, ge=0, le=1)
    seed: NonNegativeInt = 0
    rows: Literal["transitions", "all"] = "transitions"
    observations: Literal["joined", "named", "scaled"] = "joined"
    missing: float | None = None
    epochs: PositiveInt | None = None
    drop_last: bool = False
    prefetch: NonNegativeInt = 1
    block_rows: PositiveInt | None = None
    hold: Literal["auto", "nothing", "raw", "transformed"] = "auto"
    refresh_every: PositiveInt = 100
    policy_of: Pairs = Field({})
    capacity: PositiveInt | None = None
