"""The whole query: a subpolicy for each agent, a draw among its components, and the action's columns."""

from collections.abc import Sequence

import numpy as np

from backtrail.coding import Coding
from backtrail.episodes import Column
from backtrail.export.sql.choosing import best_choice
from backtrail.export.sql.columns import ROWS, text_of
from backtrail.export.sql.syntax import cannot, case, literal, name, number
from backtrail.export.target import check_target
from backtrail.policy import (
    DEFAULT,
    Component,
    Grid,
    Policy,
    Regression,
    Scorer,
    Subpolicy,
    WeightedSum,
)
from backtrail.policy.baselines import FixedDistribution
from backtrail.policy.decisions import Decisions, OutputColumns, is_set, label_places
from backtrail.regression import AdditiveModel, weighted_sum
from backtrail.spec import OptionError, PolicyError, ReadOptions, spell, warn
from backtrail.storage import Location

# SQLite's random() gives 64-bit integers, and the others' numbers in 0..1.
_UNIFORM = case([("random() BETWEEN 0 AND 1", "random()")], f"random() / {number(2**64)} + 0.5")
_SEPARATORS, _WRAPPING = ",;", "[]{}\"' "


def export_sql(policy: Policy, location: Location | None, mask: bool | None) -> str:
    if location is not None:
        check_target(location, "SQL")
    query = _query(policy, is_set(policy.read_options.allowed) if mask is None else mask)
    if any(d.explore or any(map(_samples, d.components)) for d in policy.subpolicies.values()):
        warn("The SQL takes the best action: it neither samples nor explores as this policy does.")
    if location is not None:
        with location.uploading() as draft:
            draft.write_bytes(query.encode())
    return query


def _samples(component: Component) -> bool:
    return component.sample and not component.scorer.sample


def _query(policy: Policy, mask: bool) -> str:
    output = OutputColumns(policy.spec.actions, policy.read_options, ReadOptions())
    if len(names := output.action_names) > 1 and any(
        len(subpolicy.components) > 1 for subpolicy in policy.subpolicies.values()
    ):
        raise cannot("it draws at random, and its action has several columns")
    column = policy.read_options.allowed
    allowed = (str(column) if is_set(column) else "allowed") if mask else None
    selected = [f"{ROWS}.*"]
    for own in names:
        each = {
            key: _decision(subpolicy, output, own, allowed)
            for key, subpolicy in policy.subpolicies.items()
        }
        selected.append(f"{_by_agent(policy, each)} AS {name(own)}")
    columns = ",\n".join(selected)
    # DuckDB turns a subquery into a join, which would shuffle the rows.
    order = "ORDER BY row_number() OVER ()\n" if "(SELECT" in columns else ""
    return f"-- backtrail policy {policy.version}\nSELECT {columns}\nFROM {ROWS}\n{order}"


def _by_agent(policy: Policy, decisions: dict[str, str]) -> str:
    """An agent that the policy does not act for gets a null."""
    if len(decisions) == 1:
        return next(iter(decisions.values()))
    agent, branches = text_of(policy.agents.column), []
    for key, decision in decisions.items():
        agents = [literal(own) for own, chosen in policy.policy_of.items() if chosen == key]
        if agents and key != DEFAULT:
            branches.append((f"{agent} IN ({', '.join(agents)})", decision))
    return case(branches, decisions.get(DEFAULT, "NULL"))


def _decision(subpolicy: Subpolicy, output: OutputColumns, column: str, mask: str | None) -> str:
    if subpolicy.offered is not subpolicy.scorers:
        raise PolicyError(
            "SQL cannot express this policy: it chooses among the rows of an action table. Export "
            "it with --onnx, or write its decisions to a table with `backtrail act`."
        )
    coding, branches, left = subpolicy.coding, [], 1.0
    allowed = None if mask is None else _allowed(coding, mask)
    for share, component in zip(subpolicy.rule.shares, subpolicy.components, strict=True):
        scorer, actions = _over_choices(component.scorer, subpolicy, output)
        values = output.arrays(Decisions(actions, np.ones(len(actions)), {}))[column]
        if values.ndim > 1:
            raise cannot(f"its action {column!r} is a vector")
        terms = [(1.0, _model(own, coding)) for own in (scorer, component.offsets) if own]
        choices = [literal(value) for value in values.tolist()]
        choice = best_choice(weighted_sum(terms), coding, choices, allowed)
        branches.append((f"{_UNIFORM} < {number(share / left)}", choice))
        left -= share
    return case(branches[:-1], branches[-1][1])


def _over_choices(
    scorer: Scorer, subpolicy: Subpolicy, output: OutputColumns
) -> tuple[Scorer, Column]:
    """The scorer that ranks some actions, and those actions as an action column holds them."""
    actions, layout = subpolicy.coding.actions, subpolicy.rule.layout
    if actions.kind == "discrete":
        return scorer, label_places(actions, output.actions)
    if (
        isinstance(scorer, FixedDistribution)
        and not layout.parts
        and np.isneginf(scorer.log_std).all()
    ):
        scorer = Grid(Regression.constant([0.0], subpolicy.coding), scorer.mean[None])
    if not isinstance(scorer, Grid):
        raise _foreign(scorer)
    points = np.clip(layout.middle + layout.half * scorer.points, layout.low, layout.high)
    return scorer.scorer, points


def _model(scorer: Scorer, coding: Coding) -> AdditiveModel:
    if isinstance(scorer, Regression):
        return scorer.model
    if isinstance(scorer, WeightedSum):
        parts = zip(scorer.weights, scorer.scorers, strict=True)
        return weighted_sum((weight, _model(part, coding)) for weight, part in parts)
    if (
        isinstance(scorer, FixedDistribution)
        and np.count_nonzero(scorer.logits == scorer.logits.max()) == 1
    ):
        return Regression.constant(scorer.logits, coding).model
    raise _foreign(scorer)


def _foreign(scorer: Scorer) -> PolicyError:
    if isinstance(scorer, FixedDistribution):
        return cannot("it only draws at random")
    return cannot(f"it holds a {scorer.kind!r} scorer, and not only constants, lines and trees")


def _allowed(coding: Coding, column: str) -> Sequence[str]:
    """For each label, whether the column lists it. It may be text, JSON or an array."""
    if coding.actions.kind != "discrete":
        raise OptionError("Only discrete actions can be masked.")
    labels = [spell(label) for label in coding.actions.labels]
    bare = [label.replace(" ", "") for label in labels]
    for label, own in zip(labels, bare, strict=True):
        is_flag = own in ("0", "1", "true", "false")
        if is_flag or bare.count(own) > 1 or set(own) & set(f"|{_SEPARATORS}{_WRAPPING}"):
            raise PolicyError(
                f"SQL cannot tell whether the column {column!r} allows the action {label!r}, which "
                "looks like a flag or holds a separator. Give --no-mask to allow every action."
            )
    listed = text_of(column)
    for marks, replacement in ((_SEPARATORS, "'|'"), (_WRAPPING, "''")):
        for mark in marks:
            listed = f"replace({listed}, {literal(mark)}, {replacement})"
    listed = f"('|' || {listed} || '|')"
    return [
        f"({text_of(column)} = '' OR replace({listed}, {literal(f'|{own}|')}, '') <> {listed})"
        for own in bare
    ]
