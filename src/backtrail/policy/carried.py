"""What a policy carries for training and judging. Acting needs none of it, so it is read on first use."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from backtrail.episodes import Column

Content = tuple[Mapping[str, Any], Mapping[str, Column]]
Item = TypeVar("Item")


class LearnerState:
    """What a learner saves with its policy, as `Policy.learner`, so that training can continue.

    Acting never reads it.

    Args:
        info: Values that JSON can hold, such as settings and counts.
        arrays: NumPy arrays by name, such as weights and the optimiser's state.
    """

    def __init__(self, info: Mapping[str, Any], arrays: Mapping[str, Column]) -> None:
        self._content: Content | Callable[[], Content] = info, arrays

    @classmethod
    def deferred(cls, read: Callable[[], Content]) -> "LearnerState":
        """One that is read when it is first used.

        Args:
            read: Gives its `info` and `arrays`.
        """
        state = cls({}, {})
        state._content = read
        return state

    def _read(self) -> Content:
        if callable(self._content):
            self._content = self._content()
        return self._content

    @property
    def info(self) -> Mapping[str, Any]:
        return self._read()[0]

    @property
    def arrays(self) -> Mapping[str, Column]:
        return self._read()[1]

    def __reduce__(self) -> tuple[Any, ...]:
        """An open file cannot travel to a cluster's workers."""
        return LearnerState, self._read()


class Deferred(Sequence[Item]):
    """A sequence that is made when it is first used."""

    def __init__(self, make: Callable[[], Iterable[Item]]) -> None:
        self._make = make

    @cached_property
    def _items(self) -> tuple[Item, ...]:
        return tuple(self._make())

    def __getitem__(self, place: Any) -> Any:
        return self._items[place]

    def __len__(self) -> int:
        return len(self._items)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self._items,)
