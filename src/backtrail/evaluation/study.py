"""One log, with its models fitted once. Learners, verdicts, segments and limits all ask it."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from backtrail.audit import Finding, audit
from backtrail.episodes import Column, Episodes
from backtrail.evaluation.behaviour import Behaviour
from backtrail.evaluation.choices import (
    Choices,
    continuous_choices,
    discrete_choices,
    label_choices,
)
from backtrail.evaluation.comparison import Comparison
from backtrail.evaluation.estimating import LOGGER, PolicyValue, Reweighting
from backtrail.evaluation.fitted_q import Executor
from backtrail.evaluation.limits import JudgedLimit, Limit, judge_limit
from backtrail.evaluation.nuisances import DECISIONS, LOGGED_REWARD, REWARD, Nuisances
from backtrail.evaluation.picks import taking
from backtrail.evaluation.pooled_choice import leading
from backtrail.evaluation.pooling import Pooler
from backtrail.evaluation.sample import Sample, sample_of
from backtrail.evaluation.scores import ScoreMatrix
from backtrail.evaluation.silence import settle
from backtrail.evaluation.steps import Steps
from backtrail.evaluation.target import TargetPolicy
from backtrail.evaluation.terms import Terms
from backtrail.logs import Logs
from backtrail.policy import Policy, PolicyLike, as_policy, name_of
from backtrail.spec import DiscreteActions, LogError, OptionError, ReadOptions, warn

Judged = PolicyLike | TargetPolicy | Reweighting | None
"""None stands for the logging policy."""


def one_thread() -> Any:
    """A context for the many small solves, which threads slow severalfold on a busy machine."""
    return _thread_pools().limit(limits=1, user_api="blas")


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


class Study:
    """Made from `Steps`, it holds exactly those. `Study.of` first samples a log, and audits it."""

    def __init__(
        self,
        steps: Steps,
        with_history: bool = False,
        executor: Executor | None = None,
        *,
        effect_steps: int | None = None,
        findings: Sequence[Finding] = (),
        options: ReadOptions | None = None,
        sample: Sample | None = None,
    ) -> None:
        self.steps, self.effect_steps, self.findings = steps, effect_steps, findings
        self.options, self.sample = options or ReadOptions(), sample or Sample(steps.logged)
        self.models = Nuisances(steps, with_history, executor)
        self.refit: Callable[[], Study] = partial(
            Study,
            steps,
            with_history,
            effect_steps=effect_steps,
            findings=findings,
            options=options,
            sample=sample,
        )
        """Makes this study again, and holds none of its models meanwhile."""
        self._policies: dict[Any, Reweighting] = {}

    @classmethod
    def of(
        cls,
        logs: Logs | Episodes,
        policies: Sequence[Policy] = (),
        *,
        gamma: float,
        horizon: int | None = None,
        effect_steps: int | None = None,
        seed: int = 0,
        memory: str | None = None,
        executor: Executor | None = None,
        sample: Sample | None = None,
    ) -> "Study":
        """Where one of `policies` has learned from an episode, a stage stands in, or it is left out."""
        every_row = gamma == 0 and horizon is None
        sample = sample or sample_of(logs, policies, seed, memory, every_row=every_row)
        if sample.episodes is None:
            raise LogError("No episodes are left: the policy has learned from all of them.")
        steps = steps_of(sample.episodes, logs, gamma, horizon, seed)
        findings = [] if isinstance(logs, Episodes) else findings_of(logs)
        return cls(
            steps,
            any(policy.has_memory for policy in policies),
            executor,
            effect_steps=effect_steps,
            findings=[each for each in findings if each.kind != "wait" or steps.sequential],
            options=logs.options if isinstance(logs, Logs) else None,
            sample=sample,
        )

    @property
    def episodes(self) -> Episodes:
        """As they were logged. At gamma 0, `steps.episodes` has the same rows, each on its own."""
        return self.steps.logged

    @property
    def behaviour(self) -> Behaviour:
        return self.models.behaviour

    def scores(self, outcome: str | Column = REWARD, boost: bool = True) -> ScoreMatrix:
        """Of a named outcome, or of a target for each row, which is NaN where it is unknown."""
        steps, models = self.steps, self.models
        if not isinstance(actions := steps.episodes.spec.actions, DiscreteActions):
            raise OptionError("Only discrete actions have a matrix of scores.")
        if not isinstance(outcome, str):
            model = models.regress(models.completed(outcome).values, boost)
        elif boost:
            model = models.model(self.outcome_name(outcome))
        else:
            model = models.regress(models.outcome(self.outcome_name(outcome)).values, False)
        propensity = self.behaviour.propensity
        importance = 0.0 if propensity is None else 1 / np.maximum(propensity, 1e-100)
        return ScoreMatrix(
            partial(model.by_label, descriptions=models.descriptions),
            actions.size,
            steps.episodes.action,
            model.target,
            np.where(steps.known, importance, 0.0),
            steps.known * steps.row_weight,
        )

    def outcome_name(self, name: str) -> str:
        """The reward also goes by its column's name."""
        is_reward = name == self.options.reward and name not in self.steps.episodes.outcomes
        return REWARD if is_reward else name

    def target(self, given: PolicyLike | TargetPolicy, name: str | None = None) -> TargetPolicy:
        """The policy as it is judged here, with its stages standing in."""
        if isinstance(given, TargetPolicy):
            return given
        policy, name = as_policy(given, self.episodes), name or name_of(given)
        if (acting := self.sample.acting.get(policy)) is None:
            return TargetPolicy(name, [policy])
        return TargetPolicy(name, [*policy.stages, policy], acting)

    def reweighting(self, given: Judged) -> Reweighting:
        if isinstance(given, Reweighting):
            return given.plain
        if given not in self._policies:
            target = None if given is None else self.target(given)
            name, choices = (target.name, self._choices(target)) if target else (LOGGER, None)
            self._policies[given] = Reweighting(self.models, name, choices, pooler=self._pooler)
        return self._policies[given]

    @cached_property
    def _pooler(self) -> Pooler | None:
        return Pooler.of(self.models)

    def _choices(self, target: TargetPolicy) -> Choices:
        models = self.models
        if models.discrete:
            return discrete_choices(target, self.steps, models.action_basis)
        return continuous_choices(target, self.steps, models.action_basis, models.bandwidth)

    def choosing(self, name: str, chances: Any) -> Reweighting:
        """The policy with these chances: a dense or sparse array of shape (observations, labels)."""
        choices = label_choices(chances, self.steps, self.models.action_basis)
        return Reweighting(self.models, name, choices, pooler=self._pooler)

    def taking(self, name: str, labels: Column) -> Reweighting:
        """One label, or one for each observation. Where it is not allowed, an even draw."""
        is_sparse = self.models.descriptions is not None
        return self.choosing(name, taking(labels, self.steps.episodes, is_sparse, self.steps.seed))

    def compare(self, policy: Judged, against: Judged = None, outcome: str = REWARD) -> Comparison:
        """More is better for the reward, even under `--minimise`. Other outcomes are as logged."""
        name = self.outcome_name(outcome)
        ours, theirs = (PolicyValue.of(self.reweighting(side), name) for side in (policy, against))
        return leading(Comparison(ours, theirs, self.effect_steps, self.findings))

    def gains(self, policy: Judged, against: Judged = None, outcome: str = REWARD) -> Terms:
        return self.compare(policy, against, outcome).terms

    def values(self, policy: Judged, outcome: str = REWARD) -> Terms:
        return self.compare(policy, None, outcome).value_terms

    def limit(self, policy: Judged, limit: Limit, logged: Judged = None) -> JudgedLimit:
        """`logged` is the policy that the word stands for in a limit."""
        name = self.outcome_name(limit.name)
        outcome = self.compare(policy, logged, LOGGED_REWARD if name == REWARD else name)
        per_decision = limit.label is not None and self.steps.sequential
        decisions = self.compare(policy, logged, DECISIONS) if per_decision else None
        return judge_limit(limit, outcome, decisions)


def findings_of(logs: Logs) -> list[Finding]:
    found = getattr(logs, "findings", None)
    return audit(logs, logs.options) if found is None else list(found)


def steps_of(
    episodes: Episodes, logs: object, gamma: float, horizon: int | None, seed: int
) -> Steps:
    silence = None
    if isinstance(logs, Logs) and logs.options.idle and horizon != 1 and gamma > 0:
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
