"""Small tables for the reading tests, and plain ways to look at the result."""

import textwrap

import numpy as np

from backtrail.episodes import End, transitions

ENDS = {End.TERMINATED: "terminated", End.TRUNCATED: "truncated", End.OPEN: "open"}


def write(folder, text, name="log.csv", encoding="utf-8"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(textwrap.dedent(text).lstrip("\n").encode(encoding))
    return path


def table(**columns):
    """These columns, and an action and a reward if they are not among them."""
    rows = len(next(iter(columns.values())))
    return {"action": [i % 2 for i in range(rows)], "reward": [1.0] * rows} | columns


def targets(logs, value=10.0, gamma=0.5):
    """One-step targets under a value function that always answers `value`."""
    found = transitions(logs.load(), gamma)
    return (found.reward + found.discount * value)[found.has_target].tolist()


def steps(logs, feature="x"):
    """Each transition as (observation, next observation), with None after a termination."""
    episodes = logs.load()
    values = episodes.observations()[feature].tolist()
    return [
        (values[row], None if episodes.terminated[row] else values[episodes.following[row]])
        for row in np.flatnonzero(episodes.has_target)
    ]


def ends(logs):
    return [ENDS[end] for end in logs.load().ends]


def kinds(logs):
    return {feature.name: feature.kind for feature in logs.spec.features}


def taken(logs):
    return [logs.spec.actions.labels[place] for place in logs.load().action]


def warned(logs, words):
    warnings = logs["warnings"] if isinstance(logs, dict) else logs.warnings
    return any(words in warning for warning in warnings)


def by_identity(logs, with_origins=False):
    """All that the logs hold, whatever the order of their episodes and how they were delivered."""
    episodes = logs.load()
    if not with_origins:
        episodes = episodes.replace(source=None, source_names=(), unused={})
    ordered = episodes.take(np.argsort(episodes.identity, kind="stable"))
    return {
        name: _plain(getattr(ordered, name))
        for name in type(ordered).__dataclass_fields__
        if name not in ("after", "after_allowed") or len(ordered.after_rows)
    }


def _plain(value):
    if isinstance(value, dict):
        return {name: _plain(column) for name, column in value.items()}
    return repr(value.tolist()) if isinstance(value, np.ndarray) else value
