"""Judging one policy on logs."""

from functools import partial
from typing import Any

from pydantic import Field, PositiveInt

from backtrail.episodes import Episodes
from backtrail.evaluation.contenders import Contender, PolicyLike, contender
from backtrail.evaluation.explain import excerpt, explain
from backtrail.evaluation.fitted_q import Executor
from backtrail.evaluation.result import Evaluation
from backtrail.evaluation.sample import sample_of
from backtrail.evaluation.silence import settle
from backtrail.evaluation.steps import Steps
from backtrail.evaluation.study import LOGGER, Study, one_thread
from backtrail.evaluation.summary import summarise, summarise_nothing
from backtrail.evaluation.verdict import Comparison
from backtrail.logs import Logs, read, read_for
from backtrail.policy import Policy
from backtrail.spec import Frozen, warn
from backtrail.spec.option_types import Size

DEFAULT_GAMMA = 0.99


class _Options(Frozen):
    horizon: PositiveInt | None
    gamma: float | None = Field(ge=0, le=1)
    seed: int = Field(ge=0, lt=2**32)
    memory: Size | None


def evaluate(
    policy: PolicyLike | Contender,
    logs: Any,
    *,
    against: PolicyLike | Contender | None = None,
    horizon: int | None = None,
    gamma: float | None = None,
    seed: int = 0,
    memory: str | None = None,
    executor: Executor | None = None,
) -> Evaluation:
    """Say from the logs alone whether `policy` beats the logging policy, or `against`.

    Either may be a policy, its path, `"uniform"`, `"always:LABEL"`, `"column:NAME"`, or a function
    from a dict of feature columns to an action for each row (or to a dict of probabilities by
    label). Episodes that either was trained on are left out. `gamma` defaults to the policy's.
    Logs that have not been read yet are read with the roles that the policy remembers.
    """
    options = _Options.parse({"horizon": horizon, "gamma": gamma, "seed": seed, "memory": memory})
    first = contender(policy)
    second = None if against is None else contender(against)
    if second is not None and second.name == first.name:
        second = Contender("the other policy", second.acts)
    policies = [side.policy for side in (first, second) if side and side.policy]
    gamma = options.gamma
    if gamma is None:
        gamma = policies[0].gamma if policies else DEFAULT_GAMMA
    if not isinstance(logs, Logs | Episodes):
        logs = _read(logs, policies, options.memory)
    sample = sample_of(logs, policies, options.seed, options.memory)
    if sample.episodes is None:
        names = (first.name, second.name if second else LOGGER)
        result = summarise_nothing(names, gamma, options.horizon, sample.left_out)
        return Evaluation(result, None, partial(_details, first, None, options.seed))
    steps = steps_of(sample.episodes, logs, gamma, options.horizon, options.seed)
    with one_thread():
        study = Study(steps, any(policy.has_memory for policy in policies), executor)
        sides = study.side(first), study.side(second) if second else study.logger
        comparison = Comparison(study, *sides)
        result = summarise(comparison, sample.left_out)
    # Only an excerpt outlives the call, for a report that may never be asked for.
    details = partial(_details, first, excerpt(sample.episodes, 20_000, options.seed), options.seed)
    return Evaluation(result, comparison.difference, details)


def _read(source: Any, policies: list[Policy], memory: str | None) -> Logs:
    if not policies:
        return read(source, memory=memory)
    return read_for(source, policies[0].read_options, policies[0].spec, memory=memory)


def steps_of(
    episodes: Episodes, logs: object, gamma: float, horizon: int | None, seed: int
) -> Steps:
    silence = None
    if isinstance(logs, Logs) and logs.options.idle and horizon != 1:
        episodes, silence = settle(episodes)
    steps = Steps.of(episodes, gamma, horizon, seed, silence)
    endless = steps.cut and (steps.discount[steps.known] >= 1).all()
    if horizon is None and gamma == 1 and endless:
        horizon = int(episodes.lengths.max())
        warn(
            "At gamma 1, episodes that never end have no finite value, so only their first "
            f"{horizon:,} steps count. --horizon sets that number."
        )
        return Steps.of(episodes, gamma, horizon, seed, silence)
    return steps


def _details(side: Contender, episodes: Episodes | None, seed: int) -> dict[str, Any]:
    training = {"training": dict(side.policy.training) if side.policy else {}}
    return training if episodes is None else training | explain(side, episodes, seed)
