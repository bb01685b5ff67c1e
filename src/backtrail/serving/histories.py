"""Which running episode is which, within bounds on their number and age."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from backtrail.policy.live import LivePolicy


@dataclass(slots=True)
class History:
    key: Hashable
    live: LivePolicy
    handle: int
    steps: int = 0
    seen_at: float = 0.0
    decision: str | None = None
    """The id of its latest decision."""
    reward_keys: set[str] = field(default_factory=set)


class Histories:
    """The episode that has been silent for longest is the first to go."""

    def __init__(self, count: int, age: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._count, self._age, self._clock = count, age, clock
        self._by_key: OrderedDict[Hashable, History] = OrderedDict()
        self._by_decision: dict[str | None, History] = {}

    def __len__(self) -> int:
        return len(self._by_key)

    def get(self, key: Hashable) -> History | None:
        return self._by_key.get(key)

    def of_decision(self, decision: str) -> History | None:
        """The episode whose latest decision this is."""
        return self._by_decision.get(decision)

    def advance(self, key: Hashable, live: LivePolicy, handle: int) -> History:
        """Note that an episode has made one more step."""
        history = self._by_key.setdefault(key, History(key, live, handle))
        self._by_key.move_to_end(key)
        history.steps += 1
        history.seen_at = self._clock()
        return history

    def name(self, history: History, decision: str) -> None:
        self._by_decision.pop(history.decision, None)
        history.decision = decision
        history.reward_keys.clear()
        self._by_decision[decision] = history

    def drop(self, key: Hashable) -> None:
        if (history := self._by_key.pop(key, None)) is not None:
            self._by_decision.pop(history.decision, None)
            history.live.forget(history.handle)

    def trim(self) -> int:
        """Drop what is over a bound, and say how many."""
        before, oldest_kept = len(self), self._clock() - self._age
        while self._by_key:
            oldest = next(iter(self._by_key.values()))
            if len(self) <= self._count and oldest.seen_at >= oldest_kept:
                break
            self.drop(oldest.key)
        return before - len(self)
