"""Rows for formats that store each episode's arrays, rather than a table of steps."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.interop.decoding.trees import (
    Shapes,
    Tree,
    concatenate,
    count_rows,
    leaves,
    to_column,
    to_table,
)
from backtrail.spec import ReadOptions

ROLES = {
    "episode": ("episode",),
    "episode_per_file": True,
    "features": ("obs",),
    "next_features": ("next_obs",),
    "action": ("action",),
    "reward": "reward",
    "terminated": "terminated",
    "truncated": "truncated",
}
BATCH_BYTES = 2**25


@dataclass(frozen=True, kw_only=True)
class StoredEpisode:
    """The steps of one episode, or of a chunk of one."""

    key: int | str
    observations: Tree
    """One per step, and one more where the final observation is known."""
    steps: Mapping[str, Tree]
    """The other columns: `action`, `reward` and any more."""
    terminated: bool
    truncated: bool

    @property
    def rows(self) -> int:
        return len(self.steps["reward"])


def tabulate(episodes: Iterable[StoredEpisode], shapes: Shapes) -> Iterator[pa.Table]:
    """Tables of many episodes each. `next_obs` is null but where it is a final observation."""
    held: list[StoredEpisode] = []
    size = 0
    for episode in episodes:
        if held and (size > BATCH_BYTES or episode.steps.keys() != held[0].steps.keys()):
            yield _table(held, shapes)
            held, size = [], 0
        if episode.rows:
            held.append(episode)
            size += sum(leaf.nbytes for leaf in leaves(episode.observations))
            size += 64 * episode.rows
    if held:
        yield _table(held, shapes)


def named_columns(options: ReadOptions) -> set[str]:
    """Every column that the options name, and the nested columns that hold those."""
    names = set()
    for option, value in options.given().items():
        for name in value if isinstance(value, tuple) else [value]:
            if isinstance(name, str) and option != "ignore":
                names |= {name, name.partition(".")[0]}
    return names


def _table(episodes: list[StoredEpisode], shapes: Shapes) -> pa.Table:
    lengths = np.array([episode.rows for episode in episodes])
    has_final = np.array([count_rows(t.observations) for t in episodes]) > lengths
    last = np.zeros(lengths.sum(), bool)
    last[np.cumsum(lengths) - 1] = True

    def each_row(values: Any) -> Any:
        return np.repeat(values, lengths)

    observations = to_column(concatenate([t.observations for t in episodes]), "obs", shapes)
    position = np.arange(len(last)) + each_row(np.cumsum(has_final) - has_final)
    columns = {
        "episode": pa.array([t.key for t in episodes]).take(each_row(np.arange(len(lengths)))),
        "obs": observations.take(position) if has_final.any() else observations,
        **concatenate([dict(episode.steps) for episode in episodes]),
        "terminated": last & each_row([t.terminated for t in episodes]),
        "truncated": last & each_row([t.truncated for t in episodes]),
    }
    if has_final.any():
        unknown = ~(last & each_row(has_final))
        columns["next_obs"] = observations.take(pa.array(position + 1, mask=unknown))
        shapes |= {f"next_{k}": v for k, v in shapes.items() if k.partition(".")[0] == "obs"}
    return to_table(columns, shapes)
