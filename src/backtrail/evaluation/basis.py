"""Functions of the state, in which the fitted models are linear."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.columns import Ranked
from backtrail.evaluation.steps import Steps, fading_sums

_ENTRIES = 60_000_000
"""How many numbers the state basis may hold."""
_CELLS = 96
_KNOTS = 32
_BUSY_ROWS = 30


class Group(IntEnum):
    """Columns of one group share a penalty."""

    INTERCEPT = 0
    STRONG = 1
    CLOCK = 2
    CELLS = 3
    BENDS = 4
    RANDOM = 5
    HISTORY = 6
    WEAK = 7
    CLOCKED = 8
    STEPS = 9
    CONTEXT = 10
    ENCODED = 11
    PROPENSITY = 12


@dataclass(frozen=True, eq=False)
class StateBasis:
    """The columns that matter most come first, since only some can interact with the action."""

    values: Column
    """(observations, columns)"""
    groups: Column

    def extended(self, columns: Column, group: Group) -> "StateBasis":
        if not columns.shape[1]:
            return self
        groups = np.append(self.groups, np.full(columns.shape[1], int(group)))
        return StateBasis(np.hstack([self.values, columns], dtype=np.float32), groups)


def column_limit(steps: Steps, confounding: bool = False) -> int:
    """A column that is left out costs only precision, unless it may be `confounding`."""
    most = 640 if confounding and not steps.sequential else 128
    return int(np.clip(_ENTRIES // len(steps.observation_rows) // 2, 24, most))


def state_basis(
    steps: Steps, ranked: Ranked, timed: bool, history: Column | None = None
) -> StateBasis:
    """With `timed`, the step is part of the state; with `history`, those columns are too."""
    rng = np.random.default_rng([steps.seed, 4])
    x, room = ranked.values, column_limit(steps)
    rows = steps.fit_rows[:: 1 + len(steps.fit_rows) // 5000]
    strong = max(ranked.strong, min(x.shape[1], 8))
    blocks = {
        Group.INTERCEPT: np.ones((len(x), 1), np.float32),
        Group.STRONG: x[:, :strong],
        Group.WEAK: x[:, strong:],
    }
    inputs, relevance = x[:, :32], ranked.relevance[:32]
    cells = _cells(x, None, min(room, _CELLS))
    complete = cells is not None and history is None
    if timed and steps.sequential:
        step = np.minimum(steps.observation_step, _last_busy_step(steps))
        clock = _clock(step)
        blocks[Group.CLOCK], blocks[Group.STEPS] = clock, _tents(step, steps, min(room, _KNOTS))
        lead = x[:, : room // 10]
        blocks[Group.CLOCKED] = (lead[:, :, None] * clock[:, None] / 2).reshape(len(x), -1)
        inputs, relevance = np.hstack([inputs, clock[:, :1]]), np.append(relevance, 0.6)
        finer = _cells(x, step, min(room, _CELLS)) if complete else None
        cells, complete = cells if finer is None else finer, finer is not None
    if cells is not None:
        blocks[Group.CELLS] = cells
    if history is not None and len(rows):
        blocks[Group.HISTORY] = standardised(history, rows)
    if not complete and len(rows) and inputs.size:
        count = int(np.clip(len(steps.fit_rows) // 50, 8, room // 2))
        blocks[Group.BENDS] = _bends(x[:, np.flatnonzero(ranked.smooth)[: room // 16]], rows)
        blocks[Group.RANDOM] = _random_ridges(inputs, relevance, rows, count, rng)
    ordered = sorted(blocks.items())
    groups = np.concatenate([np.full(block.shape[1], int(group)) for group, block in ordered])
    return StateBasis(np.hstack([block for _, block in ordered], dtype=np.float32), groups)


def history_columns(steps: Steps, ranked: Ranked, actions: Column) -> Column:
    """Fading sums of earlier actions, rewards and features, for each observation."""
    reward = steps.episodes.reward
    values = np.column_stack(
        [actions[:, :6], reward - reward.mean(), ranked.values[: len(steps), :4]]
    )
    sums = [fading_sums(steps.episodes, values, decay) for decay in (0.0, 0.7, 0.97)]
    return np.hstack(sums, dtype=np.float32)


def _cells(x: Column, step: Column | None, limit: int) -> Column | None:
    """One column for each distinct state, if there are few. The model is then a table."""
    mixing = np.sqrt(np.arange(x.shape[1]) + 2.1)
    for part in (slice(2000), slice(None)):  # A sample rules most logs out cheaply.
        key = np.round(x[part] @ mixing, 7) + (0 if step is None else step[part] * np.pi * 100)
        distinct, cell = np.unique(key, return_inverse=True)
        if len(distinct) > limit:
            return None
    return np.asarray((cell[:, None] == np.arange(len(distinct))) * np.float32(2))


def _last_busy_step(steps: Steps) -> int:
    """Later steps share its columns. Fitted on their few rows alone, they throw whole models off."""
    rows = steps.by_step(steps.known)
    return int(np.flatnonzero(rows >= min(_BUSY_ROWS, rows.max() / 10))[-1])


def _clock(step: Column) -> Column:
    """How far the episode has come, and how near it is to its start and to the last step."""
    last = max(int(step.max()), 1)
    progress = step / last - 0.5
    near_start = np.exp(-step / 2)
    near_end = np.exp((step - last) / 1.5)
    # The factors give each about the spread of a standardised feature.
    return np.stack([3 * progress, 2 * near_start, 2 * near_end], axis=1).astype(np.float32)


def _tents(step: Column, steps: Steps, limit: int) -> Column:
    """Any function of the step that is straight between knots; exact for short episodes."""
    knots = np.arange(int(step.max()) + 1)
    if len(knots) > limit:
        # Values jump where many episodes end at once, as at a time limit.
        ends = steps.by_step(steps.known & (steps.discount == 0))
        busiest = np.argsort(-ends, kind="stable")[:2, None] + np.arange(-2, 2)
        spaced = np.quantile(step, np.linspace(0, 1, limit - 12)).round()
        knots = np.unique(np.clip([0, 1, 2, 4, *spaced, *busiest.ravel()], 0, knots[-1]))
    table = [np.interp(np.arange(step.max() + 1), knots, tent) for tent in 4 * np.eye(len(knots))]
    return np.asarray(np.array(table, np.float32).T[step])


def _bends(x: Column, rows: Column) -> Column:
    """A change of slope at several quantiles of each column."""
    levels = np.linspace(0, 1, (9 if x.shape[1] <= 3 else 4) + 2)[1:-1]
    knots = np.quantile(x[rows], levels, axis=0).T.astype(np.float32)
    return standardised(np.abs(x[:, :, None] - knots).reshape(len(x), knots.size), rows)


def _random_ridges(
    x: Column, relevance: Column, rows: Column, count: int, rng: np.random.Generator
) -> Column:
    """A random hidden layer. Each unit reads a few columns, and bends at a logged state."""
    favour = np.maximum(relevance, 0.05)
    # The largest of these draws are a sample of columns, weighted by their relevance.
    draw = rng.random((x.shape[1], count)) ** (1 / favour[:, None])
    rank = np.argsort(np.argsort(-draw, axis=0), axis=0)
    directions = rng.normal(size=draw.shape) * np.sqrt(favour)[:, None]
    directions *= rank < rng.integers(2, 6, count)
    hidden = x @ directions.astype(np.float32)
    hidden -= hidden[rng.choice(rows, count), np.arange(count)]
    return standardised(np.abs(hidden), rows)


def standardised(values: Column, rows: Column) -> Column:
    """Each column scaled by its mean and deviation over `rows`. A constant one becomes 0."""
    sample = values[rows]
    spread = sample.std(axis=0)
    scale = np.where(spread > 1e-6 * np.abs(sample).max(axis=0), spread, np.inf)
    return np.asarray(np.clip((values - sample.mean(axis=0)) / scale, -8, 8), np.float32)
