"""A shop that makes each customer one offer per visit, for up to eight visits.

A discount earns most today, but it wears down engagement and teaches the customer to wait for the
next one. Tips earn least today and build engagement. The state is small and fully logged, so the
value of any policy follows exactly by dynamic programming.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Floats = NDArray[np.float64]

OFFERS = ("discount", "reminder", "tips")
"""The demo's actions."""
PLANS = ("basic", "family", "business")
FEATURES = ("visit", "plan", "engagement", "recent_discounts")
"""What the shop knows of a customer at each visit."""
ROLES = {"episode": "user", "time": "sent_at", "action": "offer", "reward": "spend"}
"""The keywords with which `read` takes the demo's log."""
FIRST_DAY = datetime(2026, 3, 2)

_SHAPE = (8, len(PLANS), 5, 3)
_VISIT, _PLAN, _ENGAGEMENT, _HABIT = np.indices(_SHAPE).reshape(4, -1)
_STATES = np.arange(_VISIT.size)
_DISCOUNT, _REMINDER, _TIPS = range(3)


@dataclass(frozen=True)
class Process:
    """The demo's shop, in which the value of any policy is known exactly.

    A policy is a trained `Policy`, or an array of probabilities with one row for each of `states`
    and one column for each of `OFFERS`.
    """

    effect: bool = True
    """If false, every offer works as a reminder, so all policies are worth the same."""

    @cached_property
    def states(self) -> pa.Table:
        """The features of every state."""
        plans = pa.array(PLANS).take(_PLAN)
        return pa.table([_VISIT + 1, plans, _ENGAGEMENT + 1, _HABIT], names=list(FEATURES))

    @cached_property
    def start(self) -> Floats:
        """The chance of starting in each state."""
        share = np.array([0.45, 0.3, 0.25])[_PLAN] * np.array([0.2, 0.4, 0.3, 0.1, 0])[_ENGAGEMENT]
        return np.where((_VISIT == 0) & (_HABIT == 0), share, 0.0)

    @cached_property
    def purchase(self) -> Floats:
        """The chance of a purchase, by state and offer."""
        interest = 0.1 + 0.15 * _ENGAGEMENT
        at_full_price = interest * (1 - 0.3 * _HABIT)
        return self._by_offer(interest + 0.28, at_full_price, 0.7 * at_full_price)

    @cached_property
    def basket(self) -> Floats:
        """What a purchase brings in, by state and offer."""
        price = np.array([20.0, 25.0, 30.0])[_PLAN]
        return self._by_offer(0.8 * price, price, price)

    @cached_property
    def transition(self) -> Floats:
        """The chance of each next state, by state and offer. What is short of 1 ends the episode."""
        learns = np.array([0.85, 0.8, 0.6])[_PLAN]
        rises, falls = self._by_offer(0, 0.05, learns), self._by_offer(0.7, 0.2, 0)
        habit = _HABIT[:, None] + self._by_offer(1, -1, -1).astype(int)
        returns = (1 - np.array([0.18, 0.06, 0.02, 0.01, 0.01]))[_ENGAGEMENT] * (_VISIT < 7)
        chances = np.zeros((_STATES.size, len(OFFERS), _STATES.size))
        for change, chance in ((1, rises), (-1, falls), (0, 1 - rises - falls)):
            place = (_VISIT[:, None] + 1, _PLAN[:, None], _ENGAGEMENT[:, None] + change, habit)
            following = np.ravel_multi_index(place, _SHAPE, mode="clip")
            chances[_STATES[:, None], range(len(OFFERS)), following] += chance * returns[:, None]
        return chances

    def _by_offer(self, discount: Any, reminder: Any, tips: Any) -> Floats:
        columns = (discount, reminder, tips) if self.effect else (reminder,) * 3
        return np.stack([np.full(_STATES.size, column, float) for column in columns], axis=1)

    @cached_property
    def logging(self) -> Floats:
        """The shop's present rule. Its favourite is always the discount, so copying it gains nothing."""
        group = np.select([_VISIT >= 6, _ENGAGEMENT == 4, _VISIT < 4], [0, 1, 2], default=3)
        chances = [[0.6, 0.2, 0.2], [0.42, 0.38, 0.2], [0.44, 0.14, 0.42], [0.45, 0.25, 0.3]]
        return np.take(chances, group, axis=0)

    @cached_property
    def short_sighted(self) -> Floats:
        """Always the offer that earns most today."""
        return self.best(gamma=0)

    def best(self, gamma: float = 0.99) -> Floats:
        """The policy that no other beats.

        Args:
            gamma: What spend one visit later is worth, as a share of spend now.
        """
        values = np.zeros(_STATES.size)
        for _ in range(_SHAPE[0]):
            action_values = self._look_ahead(values, gamma)
            values = action_values.max(axis=1)
        return np.eye(len(OFFERS))[action_values.argmax(axis=1)]  # type: ignore[no-any-return]

    def probabilities(self, policy: Any) -> Floats:
        """A policy's chance of each offer in each state.

        Args:
            policy: A trained `Policy`, or such an array already.
        """
        if isinstance(policy, np.ndarray):
            return policy
        answers = pa.table(policy.act(self.states, probabilities=True, seed=0))
        chances = np.zeros((_STATES.size, len(OFFERS)))
        for place, offer in enumerate(OFFERS):
            if f"p_{offer}" in answers.column_names:
                chances[:, place] = answers[f"p_{offer}"].to_numpy()
        return chances / chances.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]

    def value(self, policy: Any, gamma: float = 0.99) -> float:
        """The exact expected discounted spend per customer.

        Args:
            policy: A trained `Policy`, or an array of probabilities.
            gamma: What spend one visit later is worth, as a share of spend now.
        """
        chances, values = self.probabilities(policy), np.zeros(_STATES.size)
        for _ in range(_SHAPE[0]):
            values = (chances * self._look_ahead(values, gamma)).sum(axis=1)
        return float(self.start @ values)

    def share_of_gain(self, policy: Any, gamma: float = 0.99) -> float:
        """Where a policy lies between the logging policy (0) and the best one (1)."""
        low, high = self.value(self.logging, gamma), self.value(self.best(gamma), gamma)
        return (self.value(policy, gamma) - low) / (high - low)

    def _look_ahead(self, values: Floats, gamma: float) -> Floats:
        return self.purchase * self.basket + gamma * (self.transition @ values)

    def first_states(self, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
        return rng.choice(_STATES, count, p=self.start)

    def step(
        self, states: NDArray[np.int64], offers: NDArray[np.int64], rng: np.random.Generator
    ) -> tuple[Floats, NDArray[np.int64]]:
        """Each customer's spend and next state, which is -1 for one who does not return.

        Args:
            states: Each customer's row in `states`.
            offers: The place in `OFFERS` of what each is offered.
            rng: The source of chance.
        """
        bought = rng.random(len(states)) < self.purchase[states, offers]
        successors, thresholds = self._successors
        passed = (rng.random((len(states), 1)) >= thresholds[states, offers]).sum(axis=1)
        return bought * self.basket[states, offers], successors[states, offers, passed]

    @cached_property
    def _successors(self) -> tuple[NDArray[np.int64], Floats]:
        """The three likeliest next states and then -1, and the running total of their chances."""
        likeliest = np.argsort(-self.transition, axis=2, kind="stable")[..., :3]
        thresholds = np.take_along_axis(self.transition, likeliest, axis=2).cumsum(axis=2)
        return np.pad(likeliest, ((0, 0), (0, 0), (0, 1)), constant_values=-1), thresholds

    def simulate(
        self,
        episodes: int,
        seed: int = 0,
        *,
        policy: Any = None,
        start: datetime = FIRST_DAY,
        spread: timedelta = timedelta(days=2),
        gap: timedelta = timedelta(hours=6),
        first_user: int = 1,
    ) -> pa.Table:
        """A log of visits, in time order.

        Args:
            episodes: How many customers there are.
            seed: Fixes all that is left to chance.
            policy: What makes the offers. Default: the logging policy.
            start: When the first customer may come.
            spread: Within how long of `start` all customers first come.
            gap: The time between a customer's visits.
            first_user: The first customer's number.
        """
        rng = np.random.default_rng(seed)
        chances = self.logging if policy is None else self.probabilities(policy)
        users, states = np.arange(episodes), self.first_states(episodes, rng)
        arrival = np.sort(rng.integers(0, int(spread.total_seconds()), episodes))
        visits = []
        for _ in range(_SHAPE[0]):
            draws = rng.random((len(users), 1))
            offers = (draws >= chances[states, :-1].cumsum(axis=1)).sum(axis=1)
            spend, following = self.step(states, offers, rng)
            visits.append((users, states, offers, spend, following < 0))
            users, states = users[following >= 0], following[following >= 0]
        users, states, offers, spend, ended = map(np.concatenate, zip(*visits, strict=True))
        seconds = arrival[users] + _VISIT[states] * int(gap.total_seconds())
        features = self.states.take(states)
        columns = {
            "user": users + first_user,
            "sent_at": np.datetime64(start, "s") + seconds,
            **{name: features[name] for name in FEATURES},
            "offer": pa.array(OFFERS).take(offers),
            "spend": spend,
            "propensity": chances[states, offers],
            "terminated": ended,
        }
        return pa.table(columns).take(np.argsort(seconds, kind="stable"))


def simulate(episodes: int, seed: int = 0) -> pa.Table:
    """The demo's log, as an Arrow table.

    Args:
        episodes: How many customers there are.
        seed: Fixes all that is left to chance.

    Example:
        ```python
        import backtrail as bt
        from backtrail import demo

        logs = bt.read(demo.simulate(200), **demo.ROLES)
        print(logs.rows, "visits by", logs.episodes, "customers")
        ```
    """
    return Process().simulate(episodes, seed)


def true_value(policy: Any, gamma: float = 0.99) -> float:
    """A policy's exact value in the demo's shop, to hold an estimate against.

    Args:
        policy: A policy that was trained on the demo's log.
        gamma: What spend one visit later is worth, as a share of spend now.
    """
    return Process().value(policy, gamma)
