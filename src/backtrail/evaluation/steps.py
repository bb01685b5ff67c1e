"""The logged steps as every estimator sees them: discounts, the horizon, and where logs are cut."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backtrail.episodes import Column, End, Episodes, step_discounts
from backtrail.episodes.hashing import unit_interval
from backtrail.evaluation.silence import Silence

FOLDS = 5
COVERED = 0.05
"""The log covers a step if it follows at least this share of the episodes that last so long."""
_FIT_ROWS = 100_000


@dataclass(frozen=True, eq=False)
class Steps:
    """One entry per row, unless said otherwise."""

    episodes: Episodes
    logged: Episodes
    """As policies see them. They differ from `episodes` only if the quantity is per decision."""
    gamma: float
    horizon: int | None
    seed: int
    known: Column
    """Whether the row's outcome counts: it lies within the horizon, and ends or has a next state."""
    stub: Column
    """Whether the row serves only as the last known state, which is worth its fitted value."""
    discount: Column
    """Between a known row and what follows; 0 where nothing does, and on other rows."""
    remaining: int | None
    """The horizon, if it lies beyond what the log covers, so that the model must count down to it."""
    silence: Silence | None
    """Under `--idle`. Otherwise an open episode's last row is known not to have ended it."""

    @classmethod
    def of(
        cls,
        episodes: Episodes,
        gamma: float,
        horizon: int | None = None,
        seed: int = 0,
        silence: Silence | None = None,
    ) -> "Steps":
        logged = episodes
        if gamma == 0 and horizon is None and episodes.rows > len(episodes):
            episodes, silence = _single_decisions(episodes), None
        step, known = episodes.step, episodes.has_target
        discount, reached = step_discounts(episodes, gamma), np.ones(episodes.rows, bool)
        if silence is not None and silence.settled is not None:
            # Each episode is cut at its first row that is too recent.
            known = known & silence.settled
            reached = (step == 0) | np.roll(silence.settled, 1)

        def build(known: Column, stub: Column, remaining: int | None) -> "Steps":
            known, stub = known & reached, stub & reached
            kept = np.where(known, discount, 0.0)
            return cls(
                episodes, logged, gamma, horizon, seed, known, stub, kept, remaining, silence
            )

        whole = build(known, ~known, None)
        if horizon is None:
            return whole
        last = step == horizon - 1
        inside = step < horizon - 1
        followed = np.append(1.0, whole.censoring[0])
        if followed[min(horizon - 1, len(followed) - 1)] < COVERED:
            return build(known & inside, last | (inside & ~known), horizon)
        discount = np.where(last, 0.0, discount)
        return build(last | (known & inside), inside & ~known, None)

    def __len__(self) -> int:
        return self.episodes.rows

    @property
    def per_decision(self) -> bool:
        """Whether each row of longer episodes counts as an episode of its own, as at gamma 0."""
        return self.episodes is not self.logged

    @cached_property
    def weight(self) -> Column:
        """Each episode's sampling weight. Their mean is 1."""
        if self.episodes.weight is None:
            return np.ones(len(self.episodes))
        weight = self.episodes.weight[self.episodes.first_rows]
        return np.asarray(weight / weight.mean())

    @cached_property
    def row_weight(self) -> Column:
        return np.asarray(self.weight[self.episodes.episode_of_row])

    @cached_property
    def following(self) -> Column:
        """Where the next state lies among the observations; anywhere, if the discount is 0."""
        return np.maximum(self.episodes.following, 0)

    @cached_property
    def observation_rows(self) -> Column:
        """The row of each observation, or the row that it follows."""
        return np.concatenate([np.arange(len(self)), self.episodes.after_rows])

    @cached_property
    def observation_step(self) -> Column:
        step = self.episodes.step
        return np.concatenate([step, step[self.episodes.after_rows] + 1])

    @cached_property
    def sequential(self) -> bool:
        """False for a bandit, where nothing after the first reward counts."""
        return bool(self.discount.any() or self.stub.any())

    @cached_property
    def reach(self) -> Column:
        """The discount from the episode's start to the row."""
        episodes = self.episodes
        if episodes.discount is None and episodes.elapsed is None:
            reach = self.gamma ** episodes.step.astype(float)
        else:
            with np.errstate(divide="ignore"):
                logs = np.log(self.discount)
            before = np.where(episodes.step > 0, np.roll(logs, 1), 0.0)
            reach = np.exp(self.running_sum(before))
        return np.where(self.known | self.stub, reach, 0.0)

    @cached_property
    def leaves(self) -> Column:
        """Whether the log is cut right after the row, with the final observation known."""
        leaves = np.zeros(len(self), bool)
        leaves[self.episodes.last_rows] = True
        return np.asarray(leaves & (self.discount > 0))

    @cached_property
    def cut(self) -> bool:
        """Whether any episode needs a fitted value for what the log does not hold."""
        return bool(self.stub.any() or self.leaves.any())

    @cached_property
    def censoring(self) -> tuple[Column, Column]:
        """By step: the chance that the log follows an episode past it, and that it loses the row.

        These are Kaplan-Meier estimates, which take cuts to be independent of outcomes.
        """
        weight = self.row_weight
        going_on = np.maximum(self.by_step(weight * (self.stub | (self.discount > 0))), 1e-300)
        lost = self.by_step(weight * self.stub) / going_on
        left = self.by_step(weight * self.leaves) / going_on
        return np.cumprod(1 - lost - left).clip(0), lost

    @cached_property
    def balance(self) -> Column:
        """The weight of each row as evidence.

        A cut loses a last row that goes on, but never one that ends. Endings therefore count for
        less, or fitted values would expect too many of them. Silence loses both kinds alike.
        """
        if self.silence is not None or not self.stub.any():
            return self.known.astype(float)
        kept = 1 - self.censoring[1][self.episodes.step]
        return np.where(self.discount > 0, 1.0, kept) * self.known

    @cached_property
    def _observed(self) -> Column:
        """By step: the chance that the log holds the outcome of an episode that gets there."""
        followed, lost = self.censoring
        return np.asarray(np.append(1.0, followed[:-1]) * (1 - lost))

    @cached_property
    def stand_in(self) -> Column:
        """How many rows each stands for, since other episodes were cut before its step."""
        if not self.cut:
            return self.balance
        observed = self._observed[self.episodes.step]
        return np.asarray(self.balance / np.where(observed >= COVERED, observed, 1.0))

    @cached_property
    def covered_steps(self) -> int:
        return int(np.count_nonzero(self._observed >= COVERED))

    @cached_property
    def uncovered_share(self) -> float:
        """The share of an episode's discounted steps that lie past those which the log covers."""
        if not self.cut or self.censoring[0][-1] >= COVERED:
            return 0.0
        if not self.covered_steps:
            return 1.0
        inside = self.episodes.step < self.covered_steps
        mass = self.reach * self.stand_in * inside
        edge = self.episodes.step == self.covered_steps - 1
        # Past the edge, episodes are taken to end as often as they do before it.
        going_on = min(self.discount @ self.balance / self.balance.sum(), 1 - 1e-9)
        beyond = (mass * self.discount)[edge].sum() / (1 - going_on)
        if self.horizon is not None:
            beyond *= 1 - going_on ** (self.horizon - self.covered_steps)
        return float(beyond / (beyond + mass.sum()))

    def value_range(self, reward: Column) -> tuple[float, float]:
        """The least and the most that rewards like these can add up to."""
        discount = float(self.discount.max())
        length = (self.horizon or 1e6) if self.cut else float(self.episodes.lengths.max())
        length = min(length, 1 / (1 - discount)) if discount < 1 else length
        rewards = reward[self.known] if self.known.any() else np.zeros(1)
        low, high = float(rewards.min()), float(rewards.max())
        return min(low, low * length), max(high, high * length)

    @cached_property
    def mean_length(self) -> float:
        """The discounted number of logged decisions in an episode."""
        return float(self.reach @ (self.stand_in * self.row_weight) / len(self.episodes))

    @cached_property
    def unit(self) -> Column:
        """For each episode, the number of its user: what is resampled as a whole."""
        return np.unique(self.episodes.key_hash, return_inverse=True)[1]

    @cached_property
    def units(self) -> int:
        return int(self.unit.max()) + 1

    @cached_property
    def fold(self) -> Column:
        """Whole users, unless there are so few that folds must be stretches of rows."""
        if self.units < 2 * FOLDS:
            return np.arange(len(self)) * 2 * FOLDS // len(self) % FOLDS
        rank = np.random.default_rng([self.seed, 1]).permutation(self.units)
        return (rank % FOLDS)[self.unit][self.episodes.episode_of_row]

    @cached_property
    def fit_rows(self) -> Column:
        """The known rows that models are fitted on. Estimates use all rows."""
        rows = np.flatnonzero(self.known)
        return rows[unit_interval(rows.astype(np.uint64), self.seed) * len(rows) < _FIT_ROWS]

    @cached_property
    def fold_rows(self) -> list[Column]:
        return [self.fit_rows[self.fold[self.fit_rows] == fold] for fold in range(FOLDS)]

    def by_episode(self, values: Column) -> Column:
        return np.add.reduceat(values, self.episodes.first_rows)

    def by_step(self, values: Column) -> Column:
        return np.bincount(self.episodes.step, values)

    def running_sum(self, logs: Column) -> Column:
        """Each row's sum with the earlier rows of its episode. Minus infinity is allowed."""
        vanished = np.isneginf(logs)
        sums = [self._running(values) for values in (np.where(vanished, 0.0, logs), vanished)]
        return np.where(sums[1] > 0, -np.inf, sums[0])

    def _running(self, values: Column) -> Column:
        total = np.cumsum(values)
        before = (total - values)[self.episodes.first_rows]
        return np.asarray(total - before[self.episodes.episode_of_row])


def fading_sums(episodes: Episodes, values: Column, decay: float) -> Column:
    """For each observation: the sum of (rows, columns) `values` over earlier rows, fading."""
    through, carry = values.astype(float), np.where(episodes.step > 0, decay, 0.0)[:, None]
    reach = 1
    while carry.max() > 1e-3:  # The reach doubles with each pass.
        through[reach:] += carry[reach:] * through[:-reach]
        carry[reach:] = carry[reach:] * carry[:-reach]
        reach *= 2
    before = np.roll(through, 1, axis=0) * (episodes.step > 0)[:, None]
    return np.concatenate([before, through[episodes.after_rows]])


def _single_decisions(episodes: Episodes) -> Episodes:
    """Each row as an episode of its own, which still belongs to its user."""
    owner = episodes.episode_of_row
    return episodes.replace(
        offsets=np.arange(episodes.rows + 1),
        ends=np.full(episodes.rows, End.TERMINATED, np.int8),
        key_hash=episodes.key_hash[owner],
        identity=episodes.identity[owner],
        key=None if episodes.key is None else episodes.key[owner],
        agent=None if episodes.agent is None else episodes.agent[owner],
        is_start=None,
        after_rows=np.zeros(0, np.int64),
        after={},
        after_allowed=None,
    )
