"""A logger that changed over time or between files, and actions that change the wait for the next."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from backtrail.audit.balance import Balance
from backtrail.audit.finding import Finding, flag
from backtrail.audit.measures import (
    commonest_arms,
    critical,
    cross_fitted,
    group_means,
    inputs,
    z_by_user,
)
from backtrail.audit.propensities import ESTIMATE, claim, propensity_column
from backtrail.audit.sample import AuditSample, Variable
from backtrail.episodes import Column
from backtrail.spec import ReadOptions

_MOST_ARMS = 8
_NOTABLE_SHARE, _NOTABLE_WAIT = 0.05, 0.1


def _clocks(sample: AuditSample, options: ReadOptions) -> Iterator[tuple[str, Variable]]:
    """What could tell one period from another, each with the words for a change along it."""
    if sample.time is not None:
        name = options.time or "time"
        yield f"over {name!r}", Variable(name, sample.time, "time")
    if sample.source is not None:
        pairs = np.unique(sample.source.astype(np.int64) * sample.arms + sample.arm)
        # A file for each arm is a way to store a test, and no change in it.
        if len(pairs) > len(np.unique(sample.source)):
            yield "between files", Variable("", sample.source * 1.0, "category")
    for variable in sample.variables if sample.time is None else ():
        if variable.kind == "time" and variable.present.all():
            yield f"over {variable.name!r}", variable


def stale_propensities(balance: Balance, options: ReadOptions) -> Finding | None:
    """Propensities that hold for a part of the log alone, as after a test was ramped up."""
    clocks = list(_clocks(balance.sample, options))
    for words, clock in clocks:
        if balance.strength(clock, len(clocks)) > 1:
            if switches := _switches(balance.sample, clock):
                message = (
                    f"The action switches for everyone at once, {switches:,} times {words}, so the "
                    "rows of one period are not independent. Add a column that names each period, "
                    "and give it as --episode, with --gamma 0."
                )
                return Finding("repeat_users", (clock.name,), message, "", undermines=True)
            fix = ESTIMATE if clock.is_feature else f"{ESTIMATE} {flag('time', clock.name)}"
            message = (
                f"The shares of the actions change {words} in a way that {claim(options)} do not. "
                f"Log the chance that held on each row, or give {fix} to have it estimated."
            )
            columns = (*filter(None, [clock.name]), *propensity_column(options))
            return Finding("drift", columns, message, fix, undermines=True)
    return None


def _switches(sample: AuditSample, clock: Variable) -> int:
    """How often the action changes in a switchback test, where it lasts for long periods. Else 0."""
    switches = np.count_nonzero(np.diff(sample.arm[np.argsort(clock.values, kind="stable")]))
    is_rare = (
        sample.arms_taken <= switches < len(sample) * (1 - sample.chance.clip(0, 1).mean()) / 10
    )
    return int(switches) if clock.kind == "time" and is_rare else 0


def changed_logger(sample: AuditSample, options: ReadOptions) -> Finding | None:
    """Without propensities. Estimates allow for the time and the file, if they are told of them."""
    sample = sample.take(sample.step == 0)
    clocks = [*_clocks(sample, options), *_order_of_rows(sample)]
    if not clocks or len(sample) < 100:
        return None
    arms = commonest_arms(sample.arm, _MOST_ARMS)
    targets = np.column_stack([sample.arm[:, None] == arms, sample.reward])
    targets[:, -1] -= group_means(sample.arm, sample.reward)
    residuals = targets - cross_fitted(inputs(sample.features, len(sample)), targets, sample.user)
    *actions, reward = (residuals - residuals.mean(axis=0)).T
    for words, clock in clocks:
        changes = [_change(clock, action, sample.user, len(arms)) for action in actions]
        if max(changes) < _NOTABLE_SHARE:
            continue
        columns = tuple(filter(None, [clock.name]))
        changed = (
            f"The share of the action {sample.name_of(arms[np.argmax(changes)])} changes {words}"
        )
        if clock.is_feature:
            fix = "--propensity COLUMN"
            message = (
                f"{changed}, and no propensities were logged. Their estimates allow for that. "
                f"If the chances were recorded, {fix} is safer."
            )
            return Finding("drift", columns, message, fix, undermines=False)
        if _change(clock, reward, sample.user, 1):
            fix = flag("time", clock.name or "COLUMN")
            message = (
                f"{changed}, and so does the reward, which would pass for the action's effect. "
                f"Give {fix}, so that estimates allow for the time."
            )
            return Finding("drift", columns, message, fix, undermines=True)
    return None


def _order_of_rows(sample: AuditSample) -> Iterator[tuple[str, Variable]]:
    """A log without times is usually in their order, unless it was sorted by something else."""
    if sample.time is not None or sample.source is not None or len(sample) < 100:
        return
    sorted_by = [x for x in sample.variables if _is_sorted(x.values)]
    keys = (sample.arm, sample.reward, *(x.levels for x in sample.features))
    if any(_is_sorted(key) or np.count_nonzero(np.diff(key)) in range(1, 30) for key in keys):
        return
    if counter := min(sorted_by, key=lambda x: x.groups.max(), default=None):
        yield f"over {counter.name!r}", replace(counter, kind="time")
    else:
        order = Variable("", np.arange(len(sample)) * 1.0, "time", is_feature=False)
        yield "from the first rows to the last", order


def _is_sorted(values: Column) -> bool:
    steps = np.diff(values)
    return bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))


def _change(clock: Variable, residual: Column, user: Column, among: int) -> float:
    """The largest difference in the mean between one period and the rest that chance cannot explain."""
    levels = np.unique(clock.levels)
    periods = [clock.levels == level for level in levels]
    periods += [clock.levels <= level for level in levels[1:-1] if clock.kind != "category"]
    needed, largest = critical(2 * among * len(periods)), 0.0
    for period in periods:
        if 30 <= period.sum() <= len(period) - 30:
            difference = residual[period].mean() - residual[~period].mean()
            terms = np.sign(difference) * (period - period.mean()) * residual
            # The pooled error guards against a short period that happens to lack a rare action.
            pooled = terms.sum() / (period.std() * residual.std() * np.sqrt(len(period)) or 1)
            if min(pooled, z_by_user(terms, user)) > needed:
                largest = max(largest, abs(difference))
    return largest


def changed_wait(sample: AuditSample, options: ReadOptions) -> Finding | None:
    """Steps are counted alike, so an action that delays the next one gets no blame for that."""
    rows = np.flatnonzero(sample.follows) - 1
    if sample.time is None or options.gamma_per or len(rows) < 50:
        return None
    wait = np.diff(sample.time)[rows]
    sample = sample.take(rows)
    wait = np.minimum(wait, np.quantile(wait, 0.99))
    if not wait.mean() > 0 or wait.std() < 0.01 * wait.mean():
        return None
    arms = commonest_arms(sample.arm, _MOST_ARMS)
    targets = np.column_stack([sample.arm[:, None] == arms, wait / wait.mean()])
    known = inputs([*sample.features, Variable("", sample.step * 1.0)], len(sample))
    residuals = targets - cross_fitted(known, targets, sample.user)
    # Weighted by the logged chances, the actions are unrelated to all that came before.
    weight = 1 / np.where(np.isfinite(sample.chance), sample.chance.clip(0.02), 1)
    actions = (targets if sample.has_chances else residuals)[:, :-1]
    actions = actions - np.average(actions, axis=0, weights=weight)
    waits = residuals[:, -1] - np.average(residuals[:, -1], weights=weight)
    changes = []
    for arm, action in zip(arms, actions.T, strict=True):
        terms = weight * action * waits
        change = float(terms.sum() / (weight @ action**2 or 1))
        is_sure = z_by_user(np.sign(change) * terms, sample.user) > critical(2 * len(arms))
        if is_sure and abs(change) > _NOTABLE_WAIT and (sample.arm == arm).sum() >= 30:
            changes.append((change, arm))
    if not changes:
        return None
    change, arm = max(changes)
    name, fix = options.time or "time", "--gamma-per DURATION"
    message = (
        f"The action changes the gap in {name!r} until the next decision: after "
        f"{sample.name_of(arm)} it is {'longer' if change > 0 else 'shorter'} by {abs(change):.0%} "
        "of the mean gap. Values count steps and not time, so they miss this. Give --gamma-per "
        "with a duration (1d, or a number if the column holds numbers) to discount by time."
    )
    return Finding("wait", (name,), message, fix, undermines=True)
