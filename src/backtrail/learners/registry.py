"""Learners by name. A learner is a function `fit(logs, options) -> Policy`."""

import inspect
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from backtrail.learners.record import finished, learned_from
from backtrail.learners.values import KINDS, fit_values
from backtrail.logs import Logs
from backtrail.policy import Policy
from backtrail.replay.transforms import Transforms
from backtrail.spec import OptionError, TrainOptions, warn

Learner = Callable[..., Policy]

_LEARNERS: dict[str, Learner] = dict.fromkeys(KINDS, fit_values)
_TOLD_IF_IGNORED = {
    "start": "cannot continue an earlier policy, so it starts afresh",
    "callbacks": "does not call callbacks",
}


def register_learner(name: str, fit: Learner) -> None:
    """Make a function of your own known as an algorithm, wherever one is named.

    Args:
        name: What `algorithm=` and `--algorithm` call it.
        fit: `fit(logs, options) -> Policy`. It is also given those of `start`, `workspace`,
            `resume`, `progress`, `callbacks` and `transforms` that it has a parameter for. Without
            one for `transforms`, it gets transformed logs. How the logs were read, and which
            episodes they hold, is added to its policy.
    """
    if name == "auto" or not callable(fit):
        raise OptionError("A learner needs a name other than 'auto', and a function fit.")
    _LEARNERS[name] = fit


def learner_names() -> list[str]:
    return list(_LEARNERS)


def find_learner(name: str) -> Learner | None:
    """The learner, as `run_learner` calls it. None for other names, such as those of networks."""
    return partial(run_learner, _LEARNERS[name]) if name in _LEARNERS else None


def run_learner(fit: Learner, logs: Logs, options: TrainOptions, **context: Any) -> Policy:
    began, parameters = time.perf_counter(), inspect.signature(fit).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    taken = {name: value for name, value in context.items() if takes_all or name in parameters}
    left = {name: value for name, value in context.items() if name not in taken and value}
    for name in sorted(left.keys() & _TOLD_IF_IGNORED):
        warn(f"{options.algorithm} {_TOLD_IF_IGNORED[name]}.")
    if unusable := sorted(left.keys() & {"encoder", "sampler"}):
        raise OptionError(f"{options.algorithm} takes no {unusable[0]}; only networks do.")
    transforms = Transforms(left.get("transforms", ()))
    policy = fit(logs.map(transforms) if transforms else logs, options, **taken)
    if not isinstance(policy, Policy):
        raise OptionError(f"{options.algorithm} returned {type(policy).__name__}, not a Policy.")
    if transforms:  # They have seen the outcomes of the episodes that they left out.
        policy = learned_from(policy, logs)
    return finished(policy, logs, options, taken.get("start"), time.perf_counter() - began)
