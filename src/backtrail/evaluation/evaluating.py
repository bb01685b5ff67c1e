"""Judging one policy on logs."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt

from backtrail.episodes import Episodes
from backtrail.evaluation.estimating import LOGGER
from backtrail.evaluation.fitted_q import Executor
from backtrail.evaluation.judgement import Judgement
from backtrail.evaluation.limits import Limit
from backtrail.evaluation.result import Evaluation, Subject
from backtrail.evaluation.sample import sample_of
from backtrail.evaluation.study import Judged, Study, one_thread
from backtrail.evaluation.summary import summarise, summarise_nothing
from backtrail.evaluation.target import TargetPolicy
from backtrail.logs import Logs, read, read_for
from backtrail.policy import Policy, PolicyLike, as_policy, is_baseline, name_of
from backtrail.spec import Frozen, ReadOptions
from backtrail.spec.option_types import Size

DEFAULT_GAMMA = 0.99


class _Options(Frozen):
    horizon: PositiveInt | None
    gamma: float | None = Field(ge=0, le=1)
    effect_steps: NonNegativeInt | None
    seed: int = Field(ge=0, lt=2**32)
    memory: Size | None


def evaluate(
    policy: PolicyLike,
    logs: Any,
    *,
    against: PolicyLike | None = None,
    horizon: int | None = None,
    gamma: float | None = None,
    effect_steps: int | None = None,
    limit: str | Sequence[str] = (),
    action_table: Any = None,
    seed: int = 0,
    memory: str | None = None,
    executor: Executor | None = None,
    names: tuple[str | None, str | None] = (None, None),
    acting_rule: tuple[bool | None, float | None] = (None, None),
) -> Evaluation:
    """Say from the logs alone whether `policy` beats the logging policy, or `against`.

    Where a policy has learned from an episode, a stage of it stands in, or the episode is left out.
    `gamma` defaults to the policy's. Logs that have not been read yet are read with the roles that
    it remembers. `names` are what to call the two, and `acting_rule` is `Policy.with_rule`'s.
    """
    given = {"horizon": horizon, "gamma": gamma, "effect_steps": effect_steps}
    options = _Options.parse(given | {"seed": seed, "memory": memory})
    limits = [Limit.parse(text) for text in ([limit] if isinstance(limit, str) else limit)]
    first = policy if is_baseline(policy) else as_policy(policy).with_rule(*acting_rule)
    second = against if against is None or is_baseline(against) else as_policy(against)
    name, other = names[0] or name_of(policy), LOGGER
    if against is not None:
        other = names[1] or name_of(against)
        other = "the other policy" if other == name else other
    trained = [side for side in (first, second) if isinstance(side, Policy)]
    gamma = options.gamma
    if gamma is None:
        gamma = trained[0].gamma if trained else DEFAULT_GAMMA
    if action_table is not None or not isinstance(logs, Logs | Episodes):
        logs = _read(logs, trained, action_table, options.memory)
    reading = logs.options if isinstance(logs, Logs) else ReadOptions()
    every_row = gamma == 0 and options.horizon is None
    sample = sample_of(logs, trained, options.seed, options.memory, every_row=every_row)
    if sample.episodes is None:
        result = summarise_nothing((name, other), reading, gamma, options.horizon, sample)
        return Evaluation(result, training=first.training if isinstance(first, Policy) else {})
    if not isinstance(first, Policy):
        first = as_policy(first, sample.episodes).with_rule(explore=acting_rule[1])
    with one_thread():
        study = Study.of(
            logs,
            trained,
            gamma=gamma,
            horizon=options.horizon,
            effect_steps=options.effect_steps,
            seed=options.seed,
            executor=executor,
            sample=sample,
        )
        baseline = None if second is None else study.target(second, other)
        return evaluation_of(study, study.target(first, name), baseline, limits)


def evaluation_of(
    study: Study,
    policy: TargetPolicy,
    against: TargetPolicy | None = None,
    limits: Sequence[Limit] = (),
    logged: Judged = None,
) -> Evaluation:
    """The result of `evaluate`, from a study that has been fitted. `logged` is as in `Study.limit`."""
    comparison = study.compare(policy, against)
    result = summarise(Judgement.of(study, comparison, limits, logged))
    # The models are too large to outlive the call, for a report that may never be asked for.
    subject = Subject(study.refit, policy, against)
    return Evaluation(result, comparison.difference, subject, policy.policies[-1].training)


def _read(source: Any, policies: list[Policy], action_table: Any, memory: str | None) -> Logs:
    if not policies:
        return read(source, action_table=action_table, memory=memory)
    first = policies[0]
    tables = {"known_actions": first.action_table, "action_table": action_table}
    return read_for(source, first.read_options, first.spec, memory=memory, **tables)
