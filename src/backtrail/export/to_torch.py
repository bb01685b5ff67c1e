"""A trained policy as a PyTorch module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from backtrail.policy import Grid, Network, Regression, Scorer, Subpolicy, WeightedSum
from backtrail.policy.baselines import FixedDistribution
from backtrail.policy.offered import ByLabel, Product
from backtrail.policy.parser import RowParser
from backtrail.policy.scorer import Arrays

Tensors = dict[str, Tensor]


class TorchPolicy(nn.Module):  # type: ignore[misc]
    """A subpolicy's scorers and its acting rule. It takes what `encode` gives.

    Its networks are in `actors`.
    """

    def __init__(self, subpolicy: Subpolicy, parser: RowParser) -> None:
        super().__init__()
        self.actors = nn.ModuleList()
        # It moves with the module, and so shows the device even where there is no network.
        self.register_buffer("_anchor", torch.zeros(0), persistent=False)
        self.coding, self.views, self.rule = subpolicy.coding, subpolicy.views, subpolicy.rule
        self._subpolicy, self._parser = subpolicy, parser
        self._scorers = [self._translated(scorer) for scorer in subpolicy.offered]
        self.eval()

    def _translated(self, scorer: Any) -> Scorer:
        if isinstance(scorer, Network):
            from backtrail.models.torch_build import carry_weights

            self.actors.append(actor := scorer.config.build("torch"))
            carry_weights(scorer.actor, actor)
            return _Actor(actor)
        if isinstance(scorer, WeightedSum):
            return replace(scorer, scorers=tuple(map(self._translated, scorer.scorers)))
        if isinstance(scorer, Grid | ByLabel):
            return replace(scorer, scorer=self._translated(scorer.scorer))
        return (
            scorer
            if isinstance(scorer, Regression | FixedDistribution | Product)
            else _ThroughNumPy(scorer)
        )

    def encode(self, rows: Sequence[Mapping[str, Any]]) -> Tensors:
        """Raw rows as coded columns. A policy with memory takes the `views` of these."""
        coded, device = self._parser.encode(rows), self._anchor.device
        return {name: torch.as_tensor(values, device=device) for name, values in coded.items()}

    def forward(
        self,
        inputs: Mapping[str, Tensor],
        state: Mapping[str, Tensor] | None = None,
        allowed: Tensor | None = None,
    ) -> tuple[Tensors, Tensors]:
        """The outputs of the scorer with the largest share, and the next state.

        Beside them stand the acting rule's `probabilities` for discrete actions, and for others
        `action`: that scorer's numbers in the log's units, without noise.
        """
        with self._anchor.device:
            outputs, after = self._subpolicy.outputs(inputs, state or {}, allowed, self._scorers)
            outputs = self._subpolicy.offset(outputs)
            main = outputs[self.rule.shares.index(max(self.rule.shares))]
            if self.coding.actions.kind == "discrete":
                return main | {"probabilities": self.rule.probabilities(outputs, allowed)}, after
        middle, half = map(
            main["mean"].new_tensor, (self.rule.layout.middle, self.rule.layout.half)
        )
        return main | {"action": middle + half * main["mean"]}, after


@dataclass(frozen=True)
class _Actor(Scorer):
    actor: nn.Module

    def step(self, inputs: Arrays, state: Arrays, allowed: Any) -> tuple[Arrays, Arrays]:
        outputs, state = self.actor(inputs, state, allowed)
        return outputs, state


@dataclass(frozen=True)
class _ThroughNumPy(Scorer):
    """A user's scorer runs as it was written, so no gradient passes through it."""

    scorer: Scorer

    def step(self, inputs: Arrays, state: Arrays, allowed: Any) -> tuple[Arrays, Arrays]:
        inputs, state = (
            {name: values.numpy(force=True) for name, values in tensors.items()}
            for tensors in (inputs, state)
        )
        mask = None if allowed is None else allowed.numpy(force=True)
        outputs, state = (
            {name: torch.tensor(values) for name, values in arrays.items()}
            for arrays in self.scorer.step(inputs, state, mask)
        )
        return outputs, state
