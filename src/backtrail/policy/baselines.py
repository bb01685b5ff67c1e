"""Plain rules as scorers: a uniform choice, one fixed action, a column of actions, or a function."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from backtrail.coding import NUMBERS
from backtrail.coding.raw import RAW
from backtrail.episodes import Column
from backtrail.policy.distribution import Layout
from backtrail.policy.scorer import NEVER, Arrays, Scorer, namespace, register_scorer
from backtrail.spec import (
    Actions,
    ContinuousActions,
    DiscreteActions,
    LogError,
    OptionError,
    PolicyError,
    spell,
    suggest,
)

_WIDE = math.log(2000)
"""A normal variable with this log deviation, once cut off at -1 and 1, is uniform."""

Function = Callable[[dict[str, Column]], Any]
"""From feature columns to an action for each row, or to a mapping from label to probabilities."""


@register_scorer
@dataclass(frozen=True, eq=False)
class FixedDistribution(Scorer):
    """The same distribution for every row."""

    kind = "fixed"
    sample = True
    logits: Column
    mean: Column
    log_std: Column

    @classmethod
    def uniform(cls, actions: Actions) -> "FixedDistribution":
        layout = Layout.of(actions)
        labels, numbers = layout.parts[-1][1].stop if layout.parts else 0, len(layout.numbers)
        return cls(np.zeros(labels), np.zeros(numbers), np.full(numbers, _WIDE))

    def step(self, inputs: Arrays, state: Arrays, allowed: Any) -> tuple[Arrays, Arrays]:
        rows, xp = len(inputs[NUMBERS]), namespace(inputs[NUMBERS])
        outputs = {"scores": self.logits, "mean": self.mean, "log_std": self.log_std}
        return {
            name: xp.broadcast_to(xp.asarray(values), (rows, len(values)))
            for name, values in outputs.items()
            if len(values)
        }, state


@dataclass(frozen=True, eq=False)
class Answers(Scorer):
    """Whatever a function of the raw columns answers."""

    kind = "function"
    sample = True
    function: Function
    actions: Actions
    source: str
    """What to call it in an error."""

    def step(self, inputs: Arrays, state: Arrays, allowed: Any) -> tuple[Arrays, Arrays]:
        if not isinstance(inputs[NUMBERS], np.ndarray):
            raise PolicyError(f"{self.source} cannot be exported. Give a trained policy.")
        if isinstance(self.actions, DiscreteActions):
            labels, chances = self._chances(inputs)
            return {"scores": self._logits(labels, chances)}, state
        layout = Layout.of(self.actions)
        mean = (self._numbers(inputs) - layout.middle) / np.where(layout.half > 0, layout.half, 1)
        return {"mean": mean, "log_std": np.full(mean.shape, -np.inf)}, state

    def stored(self) -> tuple[dict[str, Any], dict[str, Column]]:
        """It cannot be restored, but this gives the policy a version."""
        return {"source": self.source}, {}

    def widened(self, inputs: Arrays) -> "Answers":
        """With room for its answers to these rows, so that one beyond the log's shows as unsupported."""
        actions = self.actions
        if isinstance(actions, DiscreteActions):
            known, labels = [*map(spell, actions.labels)], self._chances(inputs)[0]
            if len(labels) > 1 and not set(labels) & set(known):
                hint = suggest(labels[0], known, "actions")
                raise LogError(
                    f"{self.source} gives values such as {labels[0]!r}, and no action. {hint}"
                )
            if len(labels) > len(known) + 100:
                raise LogError(
                    f"{self.source} gives {len(labels):,} values, for {len(known)} actions."
                )
            new = [label for label in labels if label not in known]
            return replace(self, actions=actions.replace(labels=(*actions.labels, *new)))
        assert isinstance(actions, ContinuousActions)
        numbers = np.vstack([self._numbers(inputs), actions.low, actions.high])
        low, high = tuple(numbers.min(axis=0).tolist()), tuple(numbers.max(axis=0).tolist())
        return replace(self, actions=actions.replace(low=low, high=high))

    def _ask(self, inputs: Arrays) -> Any:
        return self.function({k.removeprefix(RAW): v for k, v in inputs.items() if k != NUMBERS})

    def _per_row(self, answers: Any, inputs: Arrays) -> Column:
        answers, rows = np.atleast_1d(np.asarray(answers)), len(inputs[NUMBERS])
        if len(answers) not in (1, rows):
            raise OptionError(f"{self.source} gave {len(answers):,} answers for {rows:,} rows.")
        answers = np.broadcast_to(answers, (rows, *answers.shape[1:]))
        if missing := np.count_nonzero((answers != answers) | np.equal(answers, np.array(None))):
            raise LogError(
                f"{self.source} gives no action in {missing:,} rows. Fill them or leave them out."
            )
        return np.asarray(answers)

    def _chances(self, inputs: Arrays) -> tuple[list[str], Column]:
        """Labels as text, and each row's chance of each."""
        answers = self._ask(inputs)
        if not isinstance(answers, Mapping):
            answers = self._per_row(answers, inputs)
            if answers.shape[1:] != (self.actions.size,) or answers.dtype.kind != "f":
                keys = answers.astype(str) if answers.dtype == object else answers
                axis = 0 if keys.ndim > 1 else None
                _, first, codes = np.unique(keys, True, True, axis=axis)
                labels = [spell(answer) for answer in answers[first].tolist()]
                return labels, codes.reshape(-1, 1) == np.arange(len(labels))
            answers = dict(zip(getattr(self.actions, "labels", ()), answers.T, strict=True))
        columns = [self._per_row(np.asarray(own, float), inputs) for own in answers.values()]
        chances = np.stack(columns, axis=1)
        if not ((chances >= 0).all() and np.allclose(chances.sum(axis=1), 1, atol=1e-4)):
            raise OptionError(
                "The rule's probabilities must be at least 0 and sum to 1 in each row."
            )
        return [spell(label) for label in answers], chances

    def _logits(self, labels: list[str], chances: Column) -> Column:
        known = {spell(label): at for at, label in enumerate(getattr(self.actions, "labels", ()))}
        spread = np.zeros((len(chances), len(known)))
        for label, column in zip(labels, chances.T, strict=True):
            if label not in known:
                hint = suggest(label, known, "actions")
                raise LogError(f"{self.source} gives {label!r}, which is not an action. {hint}")
            spread[:, known[label]] += column
        return np.asarray(np.log(spread, out=np.full_like(spread, NEVER), where=spread > 0))

    def _numbers(self, inputs: Arrays) -> Column:
        if isinstance(answers := self._ask(inputs), Mapping):
            raise OptionError(
                "The rule gave probabilities by label, but the actions are not discrete."
            )
        answers, size = self._per_row(answers, inputs), self.actions.size
        try:
            numbers = answers.astype(float).reshape(len(answers), size)
        except ValueError:
            raise OptionError(
                f"{self.source} must give {size} number(s) for each action."
            ) from None
        if not np.isfinite(numbers).all():
            raise OptionError(f"{self.source} must give finite numbers.")
        return numbers
