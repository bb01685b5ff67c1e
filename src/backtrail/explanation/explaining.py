"""Explaining one policy on logs."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt

from backtrail.episodes import Episodes
from backtrail.evaluation.evaluating import DEFAULT_GAMMA, evaluate, evaluation_of
from backtrail.evaluation.limits import Limit
from backtrail.evaluation.sample import sample_of
from backtrail.evaluation.study import Study, one_thread
from backtrail.explanation.analysis import Analysis
from backtrail.explanation.imitation import can_imitate
from backtrail.explanation.result import Explanation
from backtrail.learners.rules.fitting import checked_depth
from backtrail.logs import Logs, read, read_for
from backtrail.policy import (
    Policy,
    PolicyLike,
    as_policy,
    check_writable,
    column_of,
    is_baseline,
    name_of,
)
from backtrail.spec import Frozen, OptionError, ReadOptions
from backtrail.spec.option_types import Names, Size
from backtrail.storage import AnyPath, Location


class _Options(Frozen):
    by: Names
    horizon: PositiveInt | None
    gamma: float | None = Field(ge=0, le=1)
    effect_steps: NonNegativeInt | None
    seed: int = Field(ge=0, lt=2**32)
    memory: Size | None


def explain(
    policy: PolicyLike,
    logs: Any,
    *,
    by: str | Sequence[str] = (),
    depth: int | None = None,
    out: AnyPath | None = None,
    report: AnyPath | None = None,
    limit: str | Sequence[str] | None = None,
    horizon: int | None = None,
    gamma: float | None = None,
    effect_steps: int | None = None,
    action_table: Any = None,
    seed: int = 0,
    memory: str | None = None,
    **reading: Any,
) -> Explanation:
    """Say what a policy does and for whom it pays: as rules, by segment, and by feature.

    Args:
        policy: A policy, its path, `"uniform"`, `"always:LABEL"`, `"column:NAME"`, or a function
            from the feature columns to actions.
        logs: What `read` returned, or anything that it reads. That is read with the roles that the
            policy remembers.
        by: The columns whose segments get a gain of their own. By default they are searched for.
        depth: The most conditions in a rule. By default 2.
        out: A folder in which to save the rules as a policy.
        report: A path that ends in `.html`, for a page to share.
        limit: Limits to judge, such as `"cost<=0.02"`. By default, those that it was trained for.
        horizon: Count only this many steps of each episode.
        gamma: The discount per step. By default the policy's own, or 0.99.
        effect_steps: Your word that no action has an effect after this many steps, beyond what
            the features show.
        action_table: A table that describes the actions, or a newer one than the policy's.
        seed: Fixes the folds and samples.
        memory: A cap on the data held in memory, such as `"1GB"`.
        **reading: The keywords of `read`, for logs that have not been read yet.

    Example:
        ```python
        import backtrail as bt

        found = bt.explain("policy", "decisions.csv", by="plan", gamma=0)
        for rule in found.rules:
            print(rule["when"], "->", rule["action"])
        ```
    """
    given = {"by": by, "horizon": horizon, "gamma": gamma, "effect_steps": effect_steps}
    options = _Options.parse(given | {"seed": seed, "memory": memory})
    depth = None if depth is None else checked_depth(depth, "--depth")
    read_options = ReadOptions.parse(reading)
    folder, page = (
        None if path is None else Location(path, read_options.storage_option or None)
        for path in (out, report)
    )
    trained = None if is_baseline(policy) else as_policy(policy, read_options)
    limits = _limits(limit, trained)
    _check_outputs(policy, trained, folder, page)
    if not isinstance(logs, Logs | Episodes):
        columns = [*options.by, *filter(None, [column_of(policy)])]
        read_options = _carrying(columns, trained, read_options)
    elif read_options.given().keys() - {"storage_option"}:
        raise OptionError("These logs have been read already. Give reading options to `read`.")
    if action_table is not None or not isinstance(logs, Logs | Episodes):
        logs = _read(logs, trained, read_options, action_table, options.memory)
    if (gamma := options.gamma) is None:
        gamma = trained.gamma if trained else DEFAULT_GAMMA
    judging: dict[str, Any] = options.model_dump(exclude={"by", "gamma"}) | {"gamma": gamma}
    with one_thread():
        study, is_seen = _study(logs, trained, judging)
        if trained is None:
            trained = as_policy(policy, study.episodes)
            trained = trained.replace(read_options=study.options, gamma=gamma)
        target = study.target(trained, name_of(policy))
        evaluation = (
            evaluate(trained, logs, names=(target.name, None), **judging)
            if is_seen
            else evaluation_of(study, target, None, limits)
        )
        analysis = Analysis(study, target, None, options.by, depth, is_seen)
        explanation = Explanation(analysis, evaluation)
    if folder is not None:
        explanation.policy.save(folder)
    if page is not None:
        explanation.report(page)
    return explanation


def _study(
    logs: Logs | Episodes, policy: Policy | None, judging: dict[str, Any]
) -> tuple[Study, bool]:
    """Of the episodes that are new to the policy or a stage of it. If there are none, of all, and true."""
    policies = [policy] if policy else []
    every_row = judging["gamma"] == 0 and judging["horizon"] is None
    sample = sample_of(logs, policies, judging["seed"], judging["memory"], every_row=every_row)
    if sample.episodes is not None or policy is None:
        return Study.of(logs, policies, sample=sample, **judging), False
    return Study.of(logs, [Policy(policy.subpolicies, policy.policy_of)], **judging), True


def _limits(given: str | Sequence[str] | None, policy: Policy | None) -> list[Limit]:
    if given is None:
        given = (policy.training.get("options") or {}).get("limit") or () if policy else ()
    return [Limit.parse(text) for text in ([given] if isinstance(given, str) else given)]


def _check_outputs(
    given: PolicyLike, policy: Policy | None, folder: Location | None, page: Location | None
) -> None:
    """Before the work, which may be long."""
    if page is not None and not page.name.lower().endswith((".html", ".htm")):
        raise OptionError(f"--report writes a page, so {page} should end in .html.")
    if folder is None:
        return
    if policy is not None and not can_imitate(policy):
        raise OptionError("--out saves rules, and rules cannot choose an action of several parts.")
    is_saved = policy is not None and not isinstance(given, Policy)
    if is_saved and _place(Location(given)) == _place(folder):  # type: ignore[arg-type]
        raise OptionError(
            f"--out would replace the policy itself, in {folder}. Name another folder."
        )
    check_writable(folder)


def _place(location: Location) -> object:
    return location.local.resolve() if location.local else str(location).rstrip("/")


def _carrying(columns: list[str], policy: Policy | None, given: ReadOptions) -> ReadOptions:
    """Columns that are asked for, and have no role, are carried along as extras."""
    known = policy.read_options.replace(**given.given()) if policy else given
    roles = [known.time, known.agent, known.reward, *known.action, *known.outcomes]
    extras = [
        name
        for name in columns
        if name not in roles
        and (name in known.ignore or (known.features and name.split(".")[0] not in known.features))
        and name not in set(known.features) - set(known.ignore)
    ]
    return given.replace(extras=tuple(dict.fromkeys([*given.extras, *extras]))) if extras else given


def _read(
    source: Any, policy: Policy | None, given: ReadOptions, action_table: Any, memory: str | None
) -> Logs:
    if policy is None:
        return read(source, memory=memory, action_table=action_table, **given.given())
    tables = {"known_actions": policy.action_table, "action_table": action_table}
    return read_for(source, policy.read_options, policy.spec, given, memory, **tables)
