"""What an algorithm is: settings, a first state, a pure update, and the actor that it yields."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from jaxtyping import Array, Float, Int, PRNGKeyArray
from pydantic import Field

from backtrail.models import Actor, EncoderConfig, Layers
from backtrail.replay.batch import Batch
from backtrail.spec import Actions, Frozen

Step = Int[Array, ""]

ACTOR_CRITIC_UPDATES = 1000
"""The `earliest_stop` of an actor that follows a critic, and so lags behind the loss."""


@dataclass(frozen=True)
class Task:
    """What the networks must fit: the encoder over this log's inputs, and its actions."""

    encoder: EncoderConfig
    """The config of the encoder, already sized for the log's columns."""
    layers: Layers
    """The hidden layers of each head."""
    actions: Actions
    """The log's action space."""
    shared: bool = False
    """Whether actor and critic use one encoder."""
    value_spread: float = 1.0
    """Roughly how far values differ, in units of the scaled reward."""


class Report(NamedTuple):
    """What one update says about itself."""

    metrics: Mapping[str, Float[Array, ""]]
    """`loss` and any others."""
    errors: Float[Array, " rows"]
    """How wrong each row was; samplers get these."""


class Algorithm(Frozen):
    """The base of algorithms. Its fields are the settings that `--set` changes."""

    name: ClassVar[str]
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete",)
    bootstraps: ClassVar[bool] = True
    """Whether it uses rewards and next states."""
    whole_returns: ClassVar[bool] = False
    """Whether a batch's windows run to the end of their episodes, whatever `n_step` is."""
    extras: ClassVar[tuple[str, ...]] = ()
    """Extra columns, logged or made by transforms, that it wants in `batch.extras`."""
    traced: ClassVar[tuple[str, ...]] = ()
    """Numeric settings that arrive in `update` as arrays, so that changing them compiles nothing."""
    earliest_stop: ClassVar[int | None] = None
    """The fewest updates after which its held-out `loss` may end a run. None for never."""

    learning_rate: float = Field(1e-3, gt=0)
    """The size of the optimiser's steps."""

    def init(self, task: Task, seed: int) -> Any:
        """Networks, targets and optimiser state, as one tree. That tree is the checkpoint.

        Args:
            task: The encoder, hidden layers and actions to build for.
            seed: Fixes the first weights.
        """
        raise NotImplementedError

    def update(self, state: Any, batch: Batch, step: Step, key: PRNGKeyArray) -> tuple[Any, Report]:
        """Learn from one batch, and give the new state and a report.

        It is compiled, so it must be a pure function of its arguments.

        Args:
            state: What `init` or the last update gave.
            batch: The sampled rows.
            step: The number of updates that this state has had.
            key: This update's own JAX random key.
        """
        raise NotImplementedError

    def actor(self, state: Any) -> Actor:
        """The network within `state` that acts. A moving average of it becomes the policy.

        Args:
            state: What `init` or `update` gave.
        """
        raise NotImplementedError

    def split_traced(self) -> tuple[Self, dict[str, float]]:
        """These settings with the traced ones blanked, and the values of those."""
        values = {name: float(getattr(self, name)) for name in self.traced}
        return self.model_copy(update=dict.fromkeys(values, 0.0)), values
