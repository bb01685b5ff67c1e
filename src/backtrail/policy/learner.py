"""The learner's state, which a policy carries only so that training can continue from it."""

from collections.abc import Callable, Mapping
from typing import Any

from backtrail.episodes import Column

Content = tuple[Mapping[str, Any], Mapping[str, Column]]


class Learner:
    """`info` is plain JSON and `arrays` are weights and optimiser state; only training reads them."""

    def __init__(self, info: Mapping[str, Any], arrays: Mapping[str, Column]) -> None:
        self._content: Content | Callable[[], Content] = info, arrays

    @classmethod
    def deferred(cls, read: Callable[[], Content]) -> "Learner":
        """One that is read when first used, which acting never does."""
        learner = cls({}, {})
        learner._content = read
        return learner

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
        return Learner, self._read()
