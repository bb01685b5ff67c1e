"""Tables with a row for each episode, whose cells list its steps, as a row for each step."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from backtrail.episodes import Column
from backtrail.logs.ingest.flatten import Leaves
from backtrail.logs.ingest.inputs import Request
from backtrail.logs.ingest.names import fold
from backtrail.spec import LogError
from backtrail.tables.arrays import is_list, list_lengths
from backtrail.tables.format import OBSERVATION_ONLY

STEP, IS_LAST = "__step", "__is_last"
"""Added columns: each row's place in its episode, and whether it holds the last decision."""


@dataclass(frozen=True)
class StepLists:
    """Which lists go by step. The rewards say how many steps there are."""

    reward: str
    surplus: dict[str, int]
    """For each such column: 1 if it also holds the final observation, and else 0."""
    prefix: str
    """What their names lose, such as `steps.` where the steps are a list of objects."""

    @classmethod
    def find(cls, leaves: Leaves, request: Request) -> "StepLists | None":
        named = request.options.reward or (request.remembered and request.remembered.reward)
        wanted = {fold(named)} if named else {"reward", "rewards"}
        lengths = {x.name: list_lengths(array) for x, array in leaves if is_list(array.type)}
        rewards = [x for x in lengths if wanted & {fold(x), fold(x.partition(".")[2])}]
        if not rewards or (steps := lengths[rewards[0]]).max() < 2:
            return None
        surplus = {
            name: more for name in lengths if (more := _surplus(lengths[name], steps)) is not None
        }
        prefix = "" if fold(rewards[0]) in wanted else rewards[0].partition(".")[0] + "."
        return cls(rewards[0], surplus, prefix) if len(surplus) > 1 else None

    def as_steps(self, leaves: Leaves, source: str, rows_before: int) -> Leaves:
        """All other columns are repeated on each of their episode's rows."""
        steps = next(list_lengths(array) for field, array in leaves if field.name == self.reward)
        rows = np.where(steps > 0, steps + max(self.surplus.values()), 0)
        episode = np.repeat(np.arange(len(steps)), rows)
        step = np.arange(len(episode)) - (rows.cumsum() - rows)[episode]
        result = []
        for field, array in leaves:
            if field.name not in self.surplus or array.null_count == len(array):
                result.append((field, array.take(episode)))
                continue
            lengths = list_lengths(array)
            if (
                odd := np.flatnonzero((lengths != steps + self.surplus[field.name]) & (steps > 0))
            ).size:
                raise LogError(
                    f"{source}: column {field.name!r}, row {rows_before + odd[0] + 1}: it lists "
                    f"{lengths[odd[0]]} values, but {self.reward!r} lists {steps[odd[0]]} steps."
                )
            places = (lengths.cumsum() - lengths)[episode] + np.minimum(step, lengths[episode] - 1)
            entries = array.flatten().take(places)
            result.append((pa.field(field.name, entries.type), entries))
        result = [(x.with_name(x.name.removeprefix(self.prefix)), array) for x, array in result]
        marks = {STEP: step, IS_LAST: step == steps[episode] - 1}
        if any(self.surplus.values()):
            marks[OBSERVATION_ONLY] = step == steps[episode]
        return result + [
            (pa.field(x, pa.from_numpy_dtype(v.dtype)), pa.array(v)) for x, v in marks.items()
        ]


def _surplus(lengths: Column, steps: Column) -> int | None:
    """Lists of one length are vectors, unless every episode is that long too."""
    enough = 1.0 if np.ptp(lengths) == 0 else 0.5
    return next((more for more in (0, 1) if np.mean(lengths == steps + more) >= enough), None)
