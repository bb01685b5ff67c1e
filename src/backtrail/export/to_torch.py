"""A trained policy as a PyTorch module."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backtrail.models.torch_build import carry_weights
from backtrail.policy.decider import Decider
from backtrail.policy.rows import RowCoder

Tensors = dict[str, Tensor]


class TorchPolicy(nn.Module):  # type: ignore[misc]
    """A decider's networks, in `actors`, and its acting rule. It takes what `encode` gives."""

    def __init__(self, decider: Decider) -> None:
        super().__init__()
        self.actors = nn.ModuleList(part.config.build("torch") for part in decider.components)
        for component, actor in zip(decider.components, self.actors, strict=True):
            carry_weights(component.actor, actor)
        self.coding, self.views, self.rule = decider.coding, decider.views, decider.rule
        self._input_names = decider.input_names
        self.eval()

    def encode(self, rows: Sequence[Mapping[str, Any]]) -> Tensors:
        """Raw rows as coded columns. A policy with memory takes the `views` of these."""
        device = next(self.parameters()).device
        coded = RowCoder(self.coding).encode(rows)
        return {name: torch.as_tensor(values, device=device) for name, values in coded.items()}

    def forward(
        self,
        inputs: Mapping[str, Tensor],
        state: Mapping[str, Tensor] | None = None,
        allowed: Tensor | None = None,
    ) -> tuple[Tensors, Tensors]:
        """The outputs of the network with the largest share, and the next state.

        Beside them stand the acting rule's `probabilities` for discrete actions, and for others
        `action`: that network's numbers in the log's units, without noise.
        """
        outputs, after = [], Tensors()
        for place, (actor, names) in enumerate(zip(self.actors, self._input_names, strict=True)):
            prefix = f"{place}."
            own = {
                k.removeprefix(prefix): v for k, v in (state or {}).items() if k.startswith(prefix)
            }
            output, own = actor({name: inputs[key] for name, key in names.items()}, own, allowed)
            outputs.append(output)
            after |= {prefix + name: values for name, values in own.items()}
        main = outputs[self.rule.shares.index(max(self.rule.shares))]
        if self.coding.actions.kind == "discrete":
            return main | {"probabilities": self._probabilities(outputs, allowed)}, after
        low, high = map(main["mean"].new_tensor, (self.rule.layout.low, self.rule.layout.high))
        return main | {"action": (low + high) / 2 + (high - low) / 2 * main["mean"]}, after

    def _probabilities(self, outputs: Sequence[Tensors], allowed: Tensor | None) -> Tensor:
        rule, like = self.rule, outputs[0]["scores"]
        uniform = torch.ones_like(like) if allowed is None else allowed.to(like.dtype)
        mixed = rule.explore * uniform / uniform.sum(-1, keepdim=True)
        for output, share, sample in zip(outputs, rule.shares, rule.sample, strict=True):
            scores = output["scores"]
            greedy = nn.functional.one_hot(scores.argmax(-1), scores.shape[-1])
            mixed = mixed + (1 - rule.explore) * share * (scores.softmax(-1) if sample else greedy)
        return mixed
