"""Users' functions from a batch of episodes to new columns or fewer rows."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.spec import OptionError

PolicyGetter = Callable[[], Any]
Transform = Callable[..., Any]
"""A function, a callable object, or a class whose instances are, built once without arguments.

It gets `Episodes`, and the current policy too if it has a parameter named `policy`. It returns

- a dict of columns with one entry per row: `reward` replaces the reward, `trainable` is a mask of
  rows, and any other name becomes an extra column;
- a boolean mask of the rows, or of the episodes, to keep. A row that is left out is never
  sampled, but is still its neighbours' history and next state;
- or `Episodes`, from `take` or `replace`.
"""

_FIXED = ("action", "obs", "next_obs", "discount", "terminated", "truncated", "n_step")


class Transforms:
    """Several transforms, applied in turn. `policy` is called for those that ask for it.

    With `elsewhere`, that function of episodes and policy applies them instead, as on a cluster.
    """

    def __init__(
        self,
        transforms: Sequence[Transform] | Transform,
        policy: PolicyGetter | None = None,
        elsewhere: Callable[[Episodes, Any], Episodes] | None = None,
    ) -> None:
        self._given = list(transforms) if isinstance(transforms, Sequence) else [transforms]
        self._asks = [_asks_for_policy(transform) for transform in self._given]
        self._policy, self._elsewhere = policy, elsewhere

    def __bool__(self) -> bool:
        return bool(self._given)

    @property
    def needs_policy(self) -> bool:
        return any(self._asks)

    @cached_property
    def _steps(self) -> list[Transform]:
        """Built where they run, since a class may load something large."""
        return [given() if isinstance(given, type) else given for given in self._given]

    def __call__(self, episodes: Episodes) -> Episodes:
        return next(self.map([episodes], None))

    def map(self, blocks: Iterable[Episodes], policy: PolicyGetter | None) -> Iterator[Episodes]:
        """Each block in turn, under the policy as it is when that block is asked for."""
        fetch, apply = policy or self._policy, self._elsewhere or self.apply
        if self.needs_policy and fetch is None:
            raise OptionError(
                f"The transform {_name(self._given[self._asks.index(True)])} asks for the policy. "
                "Pass policy=, either a policy or a function that returns the current one."
            )

        def transformed(block: Episodes) -> Episodes:
            return apply(block, fetch() if fetch and self.needs_policy else None)

        return map(transformed, blocks)

    def apply(self, episodes: Episodes, policy: Any) -> Episodes:
        for step, asks in zip(self._steps, self._asks, strict=True):
            if not len(episodes):
                break
            try:
                result = step(episodes, policy=policy) if asks else step(episodes)
            except Exception as error:
                error.add_note(f"Raised by the transform {_name(step)}.")
                raise
            episodes = _applied(result, episodes, f"The transform {_name(step)}")
        return episodes


def _asks_for_policy(transform: Transform) -> bool:
    function: Any = transform
    if isinstance(transform, type):
        function = transform.__call__ if "__call__" in dir(transform) else None
    if not callable(function):
        raise OptionError(f"A transform is a function or a class with __call__, not {transform!r}.")
    try:
        parameter = inspect.signature(function).parameters.get("policy")
    except ValueError:  # Some built-in functions have no signature.
        return False
    # One that `functools.partial` has bound to a policy of its own keeps it.
    return parameter is not None and (
        parameter.default is parameter.empty or parameter.default is None
    )


def _name(step: Transform) -> str:
    return repr(getattr(step, "__name__", type(step).__name__))


def _applied(result: Any, episodes: Episodes, who: str) -> Episodes:
    if isinstance(result, Mapping):
        return _with_columns(result, episodes, who)
    if isinstance(result, Episodes):
        if result.spec != episodes.spec or result.rows > episodes.rows:
            raise OptionError(
                f"{who} may not add rows, or change the kinds of features or actions."
            )
        return _with_columns({**result.extras, "reward": result.reward}, result, who, fixed=False)
    mask = np.asarray(result)
    if mask.dtype == bool and mask.shape == (episodes.rows,):
        return _with_columns({"trainable": mask}, episodes, who)
    if mask.dtype == bool and mask.shape == (len(episodes),):
        return episodes.take(mask)
    found = f"{mask.dtype} values of shape {mask.shape}" if mask.ndim else repr(result)
    raise OptionError(
        f"{who} returned {found}. Return a dict of columns, Episodes, or a boolean mask of the "
        f"{episodes.rows} rows or {len(episodes)} episodes to keep."
    )


def _with_columns(
    given: Mapping[str, Any], episodes: Episodes, who: str, fixed: bool = True
) -> Episodes:
    columns = {name: np.asarray(values) for name, values in given.items()}
    for name, column in columns.items():
        if fixed and (name in _FIXED or name in episodes.features):
            raise OptionError(
                f"{who} returned {name!r}, which the logs define. Give the column another name."
            )
        if column.shape[:1] != (episodes.rows,):
            raise OptionError(
                f"{who} returned {name!r} with shape {column.shape}, but it needs one entry for "
                f"each of the {episodes.rows} rows."
            )
    changes: dict[str, Any] = {}
    if "reward" in columns:
        changes["reward"] = _checked_reward(columns.pop("reward"), who)
    if "trainable" in columns:
        kept = columns.pop("trainable")
        if kept.dtype != bool or kept.ndim != 1:
            raise OptionError(f"{who} must give 'trainable' as one boolean per row.")
        changes["trainable"] = kept if episodes.trainable is None else kept & episodes.trainable
    return episodes.replace(extras={**episodes.extras, **columns}, **changes)


def _checked_reward(reward: Column, who: str) -> Column:
    if reward.ndim != 1 or reward.dtype.kind not in "biuf":
        raise OptionError(f"{who} must give 'reward' as one number per row.")
    if (bad := np.flatnonzero(~np.isfinite(reward))).size:
        raise OptionError(
            f"{who} gave a reward of {reward[bad[0]]} on {bad.size} of {len(reward)} rows. "
            "Rewards must be finite."
        )
    return reward.astype(float, copy=False)
