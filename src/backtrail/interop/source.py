"""What the writers need to know of the logs that they are given."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from backtrail.episodes import Column, End, Episodes, EpisodeSource
from backtrail.spec import Actions, ContinuousActions, DiscreteActions, ReadOptions

_OPTIONAL = {
    "key": "the episode keys",
    "time": "the times",
    "agent": "the agents",
    "propensity": "the propensities",
    "allowed": "the allowed actions",
    "after_allowed": "the actions allowed after the last step",
    "discount": "the logged discounts",
    "elapsed": "the discounting by elapsed time",
}


class Source(EpisodeSource, Protocol):
    @property
    def options(self) -> ReadOptions: ...


Survey = Counter[str]
"""How often each optional part occurs in the logs, and what a writer had to do about it."""


def blocks(source: EpisodeSource) -> Iterator[Episodes]:
    for index in range(len(source.block_rows)):
        if (episodes := source.block(index)).rows:
            yield episodes


def survey(source: EpisodeSource) -> Survey:
    return sum(map(survey_block, blocks(source)), Survey())


def survey_block(episodes: Episodes) -> Survey:
    found = Survey({name: int(getattr(episodes, name) is not None) for name in _OPTIONAL})
    found.update({f"extra:{name}": 1 for name in episodes.extras})
    found.update(after=len(episodes.after_rows), sequences=int(episodes.rows > len(episodes)))
    found["history"] = 0 if episodes.trainable is None else int((~episodes.trainable).sum())
    return found


def extras(found: Survey) -> list[str]:
    return [name.removeprefix("extra:") for name in found if name.startswith("extra:")]


def dropped(found: Survey, target: str, kept: tuple[str, ...]) -> list[str]:
    """A warning that lists the optional parts which are present, and not among those `kept`."""
    lost = [words for name, words in _OPTIONAL.items() if found[name] and name not in kept]
    lost += [f"the column {name!r}" for name in extras(found) if "extras" not in kept]
    if found["history"]:
        lost.append(f"the mark on {found['history']:,} rows that serve only as history")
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


class Steps(NamedTuple):
    """The rows of a block that can be written where every step needs a next observation."""

    rows: Column
    following: Column
    """Positions in `Episodes.observations`. -1, where unknown, only follows a terminal step."""
    terminated: Column
    truncated: Column


def complete_steps(episodes: Episodes, found: Survey) -> Steps:
    """Leave out last rows that were cut off with no next observation, and count them in `found`."""
    rows = np.flatnonzero(episodes.has_target)
    episode = episodes.episode_of_row[rows]
    is_last = np.diff(episode, append=-1) != 0
    following = episodes.following[rows]
    found.update(cut=episodes.rows - len(rows), zeros=int((following < 0).sum()), steps=len(rows))
    ends = episodes.ends[episode]
    return Steps(
        rows, following, is_last & (ends == End.TERMINATED), is_last & (ends == End.TRUNCATED)
    )


def observations_at(values: Column, positions: Column) -> Column:
    """Zeros stand in at position -1."""
    picked = values[positions]
    picked[positions < 0] = 0
    return np.asarray(picked)


def step_losses(found: Survey, target: str) -> list[str]:
    notes = []
    if found["cut"]:
        notes.append(
            f"Dropped the last decision and reward of {found['cut']:,} truncated or open episodes: "
            f"{target} needs the observation after each step, and the log lacks it."
        )
    if found["zeros"]:
        notes.append(
            f"{found['zeros']:,} terminated episodes have no final observation, which {target} needs. "
            "Zeros hold its place; no value depends on it, since nothing follows a terminal step."
        )
    return notes
