"""Propensities that are not what they claim, and columns of propensities that are not used."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from backtrail.audit.balance import Balance
from backtrail.audit.finding import Finding, flag
from backtrail.audit.measures import commonest_arms, correlation, critical, explained
from backtrail.audit.sample import AuditSample, Variable
from backtrail.episodes import Column
from backtrail.spec import DiscreteActions, ReadOptions, spell

ESTIMATE = "--propensity none"
_FEWEST_ROWS, _MOST_ARMS = 100, 8


def propensity_column(options: ReadOptions) -> tuple[str, ...]:
    """Empty where the chances were stated, and not read from a column."""
    column = options.propensity or options.log_propensity
    return (column,) if column and column != "none" else ()


def claim(options: ReadOptions) -> str:
    """The propensities, as the subject of a sentence."""
    columns = propensity_column(options)
    return f"the propensities in {columns[0]!r}" if columns else "the propensities given"


def wrong_propensities(balance: Balance, options: ReadOptions) -> Finding | None:
    if balance.holds():
        return None
    sample, columns = balance.sample, propensity_column(options)
    for label, chance in _as_chance_of_one_label(sample, sample.chance):
        if columns and balance.with_chance(chance).holds():
            return _turned_wrongly(columns[0], label, options)
    if (name := _assignment(balance)) is not None:
        fix = flag("action", name)
        message = (
            f"The actions do not fit {claim(options)}, but {name!r} does. If it is what was assigned, "
            f"and the action only what was received, give {fix} and ignore the other."
        )
        return Finding("propensity", (name, *columns), message, fix, undermines=True)
    worst = balance.overall()
    evidence = "the likelier action was not taken as often as they say"
    if worst.z > critical(len(balance.arms)):
        evidence = (
            f"the action {sample.name_of(worst.arm)} was taken {worst.excess:.2f} times as often "
            "as they allow"
        )
    message = (
        f"The actions do not fit {claim(options)}: {evidence}. If rows were lost or actions "
        "overridden, mend the log: no estimate can undo that. Only if the chances were misstated, "
        f"correct them, or give {ESTIMATE} to have them estimated."
    )
    return Finding("propensity", columns, message, "", undermines=True)


def _turned_wrongly(column: str, label: str, options: ReadOptions) -> Finding:
    """The chances fit once they are turned round on the rows of the other label."""
    fix = flag("propensity-of", label)
    message = (
        f"The column {column!r} does not hold the chance of the action taken. It fits as the "
        f"chance of {label!r} on every row: give {fix}."
    )
    if options.propensity_of is not None and spell(options.propensity_of) == label:
        message = (
            f"The column {column!r} already holds the chance of the action taken, as in a file "
            f"from `act`: leave out {fix}."
        )
        fix = ""
    return Finding("propensity", (column,), message, fix, undermines=True)


def _assignment(balance: Balance) -> str | None:
    """A feature with the action's labels that mostly agrees with it, and does fit the propensities."""
    sample, actions = balance.sample, balance.sample.spec.actions
    labels = [spell(label) for label in getattr(actions, "labels", ())]
    features = {feature.name: feature for feature in sample.spec.features}
    for variable in sample.features:
        levels = features[variable.name].categories or tuple(
            map(spell, variable.distinct[:99].tolist())
        )
        if (
            variable.present.all()
            and sorted(levels) == sorted(labels)
            and len(variable.distinct) == len(labels)
        ):
            place = {label: arm for arm, label in enumerate(labels)}
            arm = np.array([place[level] for level in levels])[variable.groups - 1]
            if np.mean(arm == sample.arm) > 0.6 and Balance(replace(sample, arm=arm)).holds():
                return variable.name
    return None


def _as_chance_of_one_label(sample: AuditSample, values: Column) -> Iterator[tuple[str, Column]]:
    """With two actions: each label, and the chance of the action taken if the values are its chance."""
    actions = sample.spec.actions
    if isinstance(actions, DiscreteActions) and actions.size == 2 and np.isfinite(values).all():
        for arm in (1, 0):
            yield spell(actions.labels[arm]), np.where(sample.arm == arm, values, 1 - values)


def unused_propensities(sample: AuditSample, options: ReadOptions) -> Finding | None:
    """A column that fits the actions as their propensities would, in a log that has none."""
    is_wanted = "none" not in (options.propensity, options.log_propensity)
    if not is_wanted or sample.spec.actions.kind != "discrete" or sample.arms_taken < 2:
        return None
    for variable in sample.variables:
        if variable.kind != "number" or variable.is_entry or variable.present.mean() < 0.5:
            continue
        values = variable.values[variable.present]
        if len(values) < _FEWEST_ROWS or not -50 < values.min() <= values.max() <= 1:
            continue
        rows = sample.bare().take(variable.present)
        for fix, chance in _readings(rows, variable.name, values):
            if _fits(Balance(rows).with_chance(chance)):
                message = (
                    f"The column {variable.name!r} fits the logged actions as their propensities "
                    f"would, but is {'taken as a feature' if variable.is_feature else 'not used'}. "
                    f"If it holds them, give {fix}."
                )
                matters = _matters(rows, variable.take(variable.present), fix)
                undermines = matters and variable.name not in options.ignore
                return Finding("unused_propensity", (variable.name,), message, fix, undermines)
    return None


def _readings(sample: AuditSample, name: str, values: Column) -> Iterator[tuple[str, Column]]:
    """The flags by which a column could be read as propensities, and the chances that each gives."""
    if values.max() <= 0:
        yield flag("log-propensity", name), np.exp(values)
    elif values.min() >= 0 and ((values > 0) & (values < 1)).any():
        yield flag("propensity", name), values
        for label, chance in _as_chance_of_one_label(sample, values):
            yield f"{flag('propensity', name)} {flag('propensity-of', label)}", chance


def _fits(balance: Balance) -> bool:
    """The weights of every arm average 1, and the log is large enough to have shown otherwise."""
    sample = balance.sample
    if sample.chance.min() <= 0 or not balance.holds():
        return False
    possible = sample.arms_taken if sample.allowed is None else sample.allowed.sum(axis=1)
    weights = np.where(sample.chance < 1, 1 / (sample.chance * possible), 1)
    error = weights.std() / np.sqrt(len(weights))
    return bool(error < 0.08 and abs(weights.mean() - 1) < 3 * error + 0.02)


def _matters(sample: AuditSample, variable: Variable, fix: str) -> bool:
    """Whether the estimate is wrong without it. One label's chance serves as a feature too."""
    if variable.is_feature and "--propensity-of" in fix:
        return False
    if variable.is_feature and explained(sample.arm, variable.values) > 0.01:
        return True
    arms = [sample.arm == arm for arm in commonest_arms(sample.arm, _MOST_ARMS)]
    links = [correlation(variable.values[k], sample.reward[k]) * np.sqrt(k.sum()) for k in arms]
    return bool(np.abs(links).max() > critical(2 * len(arms)))
