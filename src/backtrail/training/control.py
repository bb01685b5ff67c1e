"""Control tasks in `auto`: which logs they are, which networks to try, and which one to bet on.

Over a long horizon no log proves a gain, so the choice rests on rollouts: in the user's environment,
in a simulator learned from the log if it has few dimensions, or else on the order of the ladder.
Importing this does not import JAX.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from backtrail.logs import Logs
from backtrail.policy import Policy
from backtrail.spec import TrainOptions
from backtrail.training.best_episodes import rank_episodes
from backtrail.training.shape import FEW_DIMENSIONS, dimensions, has_episodes, is_control, sample

__all__ = ["CLONE", "Bet", "best_bet", "is_control", "ladder"]

CLONE, BEST_EPISODES = "clone", "best-episodes"

Candidate = tuple[str, dict[str, Any]]

# The best episodes are too few to spare any, and a clone's play improves beyond its least loss.
_BEST: Candidate = "bc", {"best_episodes": 0.2, "held_out": 0, "averaging": 1000}
_FALLBACK_UPDATES = 3000
# The likeliest winners come first, since a budget drops the last.
_FEW_DIMENSIONS: dict[str, list[Candidate]] = {
    "discrete": [
        ("iql", {"temperature": 10}),
        ("cql", {"conservatism": 0.02}),
        ("cql", {"conservatism": 0.1}),
    ],
    "continuous": [
        ("iql", {"temperature": 3}),
        ("td3bc", {"alpha": 2.5}),
        ("td3bc", {"alpha": 25}),
        ("td3bc", {"alpha": 100}),
    ],
    "composite": [("iql", {"temperature": 10}), ("iql", {"temperature": 3})],
}
# A skilled logger leaves the critic little to learn, and sharper weights would follow its errors.
_MANY_DIMENSIONS = _FEW_DIMENSIONS | {
    "continuous": [("rebrac", {"temperature": 0.3}), ("iql", {"temperature": 3})]
}
# Near one logger its own next steps are a fair guide, and carry a fall back to its cause sooner.
_OPTIONS = {"rebrac": {"n_step": 10}}


class Bet(NamedTuple):
    name: str
    reason: str
    scores: dict[str, float | None]
    """Each candidate's mean return, real or simulated, where there is one."""


def _can_simulate(logs: Logs, options: TrainOptions) -> bool:
    has_memory = options.encoder != "mlp" or options.frames > 1
    has_memory |= options.previous_action or options.previous_reward
    return (
        dimensions(logs.spec) <= FEW_DIMENSIONS
        and all(feature.kind not in ("category", "image") for feature in logs.spec.features)
        and not (has_memory or options.policy_of)
        and logs.block(0).allowed is None
    )


def ladder(logs: Logs, options: TrainOptions, sampler: Any = None) -> dict[str, TrainOptions]:
    """The candidates by name, likeliest winner first. A `--set` key goes to those that have it."""
    from backtrail.algorithms.registry import find_algorithm
    from backtrail.training.settings import resolve_settings

    actions, is_small = logs.spec.actions, dimensions(logs.spec) <= FEW_DIMENSIONS
    candidates = (_FEW_DIMENSIONS if is_small else _MANY_DIMENSIONS)[actions.kind]
    if has_episodes(logs):
        is_mixed = rank_episodes(sample(logs)).mixed
        candidates = [_BEST, *candidates] if is_mixed else [*candidates, _BEST]
    fields = {name: find_algorithm(name, actions).model_fields for name, _ in [_BEST, *candidates]}
    given = {key.replace("-", "_").removeprefix("algorithm."): v for key, v in options.set.items()}
    anyones = set().union(*fields.values())
    # Nothing could then show that another is better, and the clone only stands by.
    is_settled = not options.env and not _can_simulate(logs, options) and is_control(logs)
    candidates = candidates[:1] if is_settled else candidates

    found: dict[str, TrainOptions] = {}
    for algorithm, own in [*candidates, ("bc", {})]:
        others = anyones - fields[algorithm].keys()
        settings = own | {key: value for key, value in given.items() if key not in others}
        name = "-".join([algorithm, *(f"{key}-{settings[key]}" for key in own)])
        name = name if algorithm != "bc" else BEST_EPISODES if own else CLONE
        chosen = options.replace(**_OPTIONS.get(algorithm, {}) | options.given()).replace(
            algorithm=algorithm, set=settings, budget=None, ray=None, workers=None
        )
        resolve_settings(
            chosen, actions, sampler=sampler
        )  # A wrong key stops all before any trains.
        found.setdefault(name, chosen)
    if is_settled and options.updates is None:
        found[CLONE] = found[CLONE].replace(updates=_FALLBACK_UPDATES)
    return found


def best_bet(logs: Logs, trained: Mapping[str, Policy], options: TrainOptions) -> Bet:
    """`trained` are those of the ladder's candidates that finished, in its order."""
    if options.env:
        return _by_rollouts(trained, options)
    if len(trained) > 1 and CLONE in trained and _can_simulate(logs, options):
        subpolicies = [policy.subpolicy_for() for policy in trained.values()]
        if all(d.coding == subpolicies[0].coding and not d.has_memory for d in subpolicies):
            return _by_simulation(logs, trained, options.seed)
    name = next(iter(trained))
    reasons = {
        CLONE: "no other candidate finished",
        BEST_EPISODES: "the log mixes loggers of different skill, and this clones the best",
    }
    reason = reasons.get(name, "it seeks higher returns while staying near the logged actions")
    return Bet(name, f"{name} is the best bet, since {reason}.", dict.fromkeys(trained))


def _by_rollouts(trained: Mapping[str, Policy], options: TrainOptions) -> Bet:
    from backtrail.training.selection import env_return
    from backtrail.training.settings import CommonSettings

    given = {key.replace("-", "_").removeprefix("common."): v for key, v in options.set.items()}
    common = CommonSettings.parse({k: v for k, v in given.items() if k.startswith("env_")})
    scores = {name: env_return(one, options, common, fresh=True) for name, one in trained.items()}
    best = min if next(iter(trained.values())).read_options.minimise else max
    name = best(scores, key=scores.__getitem__)
    reason = f"{name} did best in {options.env}, with a mean return of {scores[name]:.4g}."
    return Bet(name, reason, dict(scores))


def _by_simulation(logs: Logs, trained: Mapping[str, Policy], seed: int) -> Bet:
    from backtrail.training.dynamics import Dynamics

    episodes = sample(logs)
    dynamics = Dynamics.fit(episodes, trained[CLONE].subpolicy_for().coding, seed)
    returns = {name: dynamics.returns(policy.subpolicy_for()) for name, policy in trained.items()}
    # The clone runs the least risk, and so stands unless another is clearly better.
    name = CLONE
    for other in trained:
        gain = returns[other] - returns[name]
        if gain.mean() > 2 * gain.std() / np.sqrt(len(gain)):
            name = other
    scores = {one: episodes.sign * float(own.mean()) for one, own in returns.items()}
    reason = (
        f"{name} is the best bet: in a simulator learned from the log its mean return is "
        f"{scores[name]:.4g}"
        + ("." if name == CLONE else f", and the clone's {scores[CLONE]:.4g}.")
    )
    return Bet(name, reason, dict(scores))
