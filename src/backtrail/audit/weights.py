"""Logs that were thinned, and are read without the weights that undo it."""

from dataclasses import replace

from backtrail.audit.balance import Balance
from backtrail.audit.echoes import ALMOST_ALL
from backtrail.audit.finding import Finding, flag, ignoring
from backtrail.audit.hindsight import events
from backtrail.audit.measures import explained
from backtrail.audit.sample import AuditSample, Variable
from backtrail.spec import ReadOptions


def unused_weights(sample: AuditSample, options: ReadOptions) -> Finding | None:
    """A column by which rows were thinned: set by the outcome, or making the propensities fit."""
    if options.weight:
        return None
    for variable in sample.variables:
        if _could_be_weights(variable) and _thins(variable, sample):
            fix = flag("weight", variable.name)
            message = (
                f"The column {variable.name!r} looks like a sampling weight, but is "
                f"{'taken as a feature' if variable.is_feature else 'not used'}. If it says how "
                f"many rows each row stands for, give {fix}."
            )
            if variable.is_feature:
                message += f" If not, give {ignoring([variable.name], options)}."
            undermines = variable.name not in options.ignore
            return Finding("unused_weight", (variable.name,), message, fix, undermines)
    return None


def _could_be_weights(variable: Variable) -> bool:
    values = variable.values
    if variable.kind != "number" or variable.is_entry or not values.min() > 0:
        return False
    return 2 <= len(variable.distinct) <= min(20, len(values) / 20)


def _thins(variable: Variable, sample: AuditSample) -> bool:
    weights = variable.values
    if (event := events(sample)) is not None:
        # The rows that are kept whole are the rare ones in the full log.
        whole = weights == weights.min()
        by_outcome = explained(variable.groups, event * 1.0) > ALMOST_ALL
        if by_outcome and weights[whole].sum() < weights.sum() / 3:
            return True
    if not sample.has_chances or Balance.of(sample).holds():
        return False
    return Balance.of(replace(sample.bare(), weight=weights)).holds()
