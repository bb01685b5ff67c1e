"""A scorer applied to the actions on offer, which need not be those that it was trained with."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from backtrail.coding import KNOWN, NUMBERS
from backtrail.policy.baselines import FixedDistribution
from backtrail.policy.scorer import NEVER, Arrays, Scorer, namespace
from backtrail.policy.scorers import WeightedSum
from backtrail.policy.towers import Tower, Towers


def reads_actions(scorer: Scorer) -> bool:
    """Whether it can score an action by its features."""
    if isinstance(scorer, WeightedSum):
        return any(map(reads_actions, scorer.scorers))
    return type(scorer).pair_scores is not Scorer.pair_scores


def is_uniform(scorer: Scorer) -> bool:
    return isinstance(scorer, FixedDistribution) and not scorer.logits.any()


def over_actions(scorer: Scorer, actions: Arrays, trained: int, is_part: bool = False) -> Scorer:
    """A scorer with one score for each of `actions`, which are as `Catalogue.inputs` gives them.

    One that knows only its `trained` labels never chooses a new action. Where it `is_part` of a
    score, as an offset is, it adds its average to a new action's.
    """
    if isinstance(scorer, Towers):
        return Product(scorer.rows, scorer.action_vectors(actions).T)
    if isinstance(scorer, WeightedSum) and reads_actions(scorer):
        parts = tuple(over_actions(part, actions, trained, True) for part in scorer.scorers)
        return WeightedSum(scorer.weights, parts)
    if reads_actions(scorer):
        return _Pairs(scorer, actions)
    return ByLabel(scorer, actions[KNOWN], trained, is_part or is_uniform(scorer))


@dataclass(frozen=True, eq=False)
class Product(Scorer):
    """The actions' vectors are worked out once, which leaves one product for each block of rows."""

    rows: Tower
    vectors: Any

    def scores(self, inputs: Arrays) -> Any:
        return self.rows(inputs) @ namespace(inputs[NUMBERS]).asarray(self.vectors)


@dataclass(frozen=True, eq=False)
class _Pairs(Scorer):
    scorer: Scorer
    actions: Arrays

    def scores(self, inputs: Arrays) -> Any:
        xp = namespace(inputs[NUMBERS])
        return self.scorer.pair_scores(inputs, {k: xp.asarray(v) for k, v in self.actions.items()})


@dataclass(frozen=True, eq=False)
class ByLabel(Scorer):
    """A scorer of the labels at training, picked out in the order of the actions on offer."""

    scorer: Scorer
    known: Any
    trained: int
    averages: bool

    def step(self, inputs: Arrays, state: Arrays, allowed: Any) -> tuple[Arrays, Arrays]:
        xp = namespace(inputs[NUMBERS])
        outputs, state = self.scorer.step(inputs, state, self._allowed(allowed, inputs))
        scores = outputs["scores"]
        new = scores.mean(axis=1, keepdims=True) if self.averages else scores[:, :1] * 0 + NEVER
        return {
            "scores": xp.concatenate([new, scores], axis=1)[:, xp.asarray(self.known) + 1]
        }, state

    def _allowed(self, allowed: Any, inputs: Arrays) -> Any:
        """Among the labels at training, since a network may compare those that are allowed."""
        if self.averages or not isinstance(self.known, np.ndarray):
            return None
        xp, places = namespace(inputs[NUMBERS]), np.full(self.trained + 1, -1)
        places[self.known] = np.arange(len(self.known))
        offered = xp.asarray(places[:-1] >= 0)
        if allowed is None:
            return xp.broadcast_to(offered, (len(inputs[NUMBERS]), self.trained))
        return allowed[:, xp.asarray(np.maximum(places[:-1], 0))] & offered
