"""What the writers need to know of the logs that they are given."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from backtrail.episodes import Column, End, Episodes, EpisodeSource
from backtrail.spec import Actions, ContinuousActions, DiscreteActions, LogError, ReadOptions

_OPTIONAL = {
    "key": "the episode keys",
    "time": "the times",
    "agent": "the agents",
    "propensity": "the propensities",
    "allowed": "the allowed actions",
    "after_allowed": "the actions allowed after the last step",
    "discount": "the logged discounts",
    "elapsed": "the discounting by elapsed time",
    "weight": "the sampling weights",
    "action_table": "the action table",
    "observed": "the mark on unknown rewards (they are written as 0)",
}


class WritableLogs(EpisodeSource, Protocol):
    @property
    def options(self) -> ReadOptions: ...


Tally = Counter[str]
"""How often each optional part occurs in the logs, and what a writer had to do about it."""


def blocks(source: EpisodeSource) -> Iterator[Episodes]:
    for index in range(len(source.block_rows)):
        if (episodes := source.block(index)).rows:
            yield episodes


def tally_logs(source: EpisodeSource) -> Tally:
    return sum(map(tally_block, blocks(source)), Tally())


def tally_block(episodes: Episodes) -> Tally:
    tally = Tally({name: int(getattr(episodes, name) is not None) for name in _OPTIONAL})
    tally.update({f"extra:{name}": 1 for name in episodes.extras})
    tally.update({f"outcome:{name}": 1 for name in episodes.outcomes}, minimise=episodes.minimise)
    tally.update(after=len(episodes.after_rows), sequences=int(episodes.rows > len(episodes)))
    tally["history"] = 0 if episodes.trainable is None else int((~episodes.trainable).sum())
    return tally


def names_of(tally: Tally, kind: str) -> list[str]:
    """Those of the columns of one kind: `extra` or `outcome`."""
    return [key.removeprefix(f"{kind}:") for key in tally if key.startswith(f"{kind}:")]


def dropped(tally: Tally, target: str, kept: tuple[str, ...]) -> list[str]:
    """A warning that lists the optional parts which are present, and not among those `kept`."""
    lost = [words for name, words in _OPTIONAL.items() if tally[name] and name not in kept]
    for kind in ("extra", "outcome"):
        lost += [f"the column {name!r}" for name in names_of(tally, kind) if kind not in kept]
    if tally["history"]:
        lost.append(f"the mark on {tally['history']:,} rows that serve only as history")
    return [f"Dropped, since {target} cannot hold them: {', '.join(lost)}."] if lost else []


def action_parts(
    actions: Actions, values: Column, name: str
) -> list[tuple[str, DiscreteActions | ContinuousActions, Column]]:
    """Each simple part of an action column: its name, its space and its values."""
    if actions.kind == "discrete":
        return [(name, actions, values.reshape(-1).astype(np.int64))]
    if actions.kind == "continuous":
        shape = actions.shape if np.prod(actions.shape) == actions.size else (actions.size,)
        return [(name, actions, values.reshape(len(values), *shape))]
    names = actions.parts or [f"{name}.{position}" for position in range(len(actions.spaces))]
    return [
        action_parts(space, values[:, place], part)[0]
        for part, space, place in zip(names, actions.spaces, actions.slices, strict=True)
    ]


def whole_numbers(actions: DiscreteActions) -> Column | None:
    """The labels as an array, if they are ids from 0 up, or vectors of such."""
    labels: Any = np.array(actions.labels, object)
    if all(type(label) is int and 0 <= label < 2**16 for label in labels.flat):
        return np.array(actions.labels, np.int64)
    return None


class CompleteSteps(NamedTuple):
    """The rows of a block that can be written where every step needs a next observation."""

    rows: Column
    following: Column
    """Positions in `Episodes.observations`. -1, where unknown, only follows a terminal step."""
    terminated: Column
    truncated: Column


def complete_steps(episodes: Episodes, tally: Tally) -> CompleteSteps:
    """Leave out last rows that were cut off with no next observation, and count them in `tally`."""
    rows = np.flatnonzero(episodes.has_target)
    episode = episodes.episode_of_row[rows]
    is_last = np.diff(episode, append=-1) != 0
    following = episodes.following[rows]
    tally.update(cut=episodes.rows - len(rows), zeros=int((following < 0).sum()), steps=len(rows))
    ends = episodes.ends[episode]
    return CompleteSteps(
        rows, following, is_last & (ends == End.TERMINATED), is_last & (ends == End.TRUNCATED)
    )


def observations_at(values: Column, positions: Column) -> Column:
    """Zeros stand in at position -1."""
    picked = values[positions]
    picked[positions < 0] = 0
    return np.asarray(picked)


def step_losses(tally: Tally, target: str, kept: tuple[str, ...] = ()) -> list[str]:
    """Warnings of all that a library which stores complete steps could not hold."""
    if not tally["steps"]:
        raise LogError(f"No step has a known next observation, which {target} needs.")
    notes = dropped(tally, target, kept)
    if tally["minimise"]:
        notes.append(f"Rewards were negated, since {target} takes more as better.")
    if tally["cut"]:
        notes.append(
            f"Dropped the last decision and reward of {tally['cut']:,} truncated or open episodes: "
            f"{target} needs the observation after each step, and the log lacks it."
        )
    if tally["zeros"]:
        notes.append(
            f"{tally['zeros']:,} terminated episodes have no final observation, which {target} needs. "
            "Zeros hold its place; no value depends on it, since nothing follows a terminal step."
        )
    return notes
