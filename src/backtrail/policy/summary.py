"""A policy described for people, in a terminal or a notebook."""

from collections.abc import Mapping
from typing import Any

from backtrail.policy.agents import Agents
from backtrail.policy.subpolicy import Subpolicy
from backtrail.spec import Actions, ContinuousActions, DiscreteActions, spell
from backtrail.spec.plain import fact_table

Facts = list[tuple[str, str]]


def as_text(version: str, lines: Facts) -> str:
    width = max(len(title) for title, _ in lines)
    return "\n".join([f"Policy {version}", *(f"  {k:{width}}  {v}" for k, v in lines)])


def as_html(version: str, lines: Facts) -> str:
    return fact_table([("policy", version), *lines])


def facts(policy: Agents, gamma: float, training: Mapping[str, Any]) -> Facts:
    run = [str(training["algorithm"])] if "algorithm" in training else []
    run += [f"{training[k]:,} {k}" for k in ("updates", "rows") if isinstance(training.get(k), int)]
    lines = [("training", ", ".join([*run, f"gamma {gamma:g}"]))]
    if isinstance(evaluation := training.get("evaluation"), dict) and "verdict" in evaluation:
        lines.append(("verdict", str(evaluation["verdict"])))
    for name, subpolicy in policy.subpolicies.items():
        prefix = f"{name}: " if len(policy.subpolicies) > 1 else ""
        if agents := [agent for agent, chosen in policy.policy_of.items() if chosen == name]:
            lines.append((f"{prefix}agents", _listed(agents)))
        lines += [(prefix + title, text) for title, text in _subpolicy_lines(subpolicy)]
    return lines


def _subpolicy_lines(subpolicy: Subpolicy) -> Facts:
    count = sum(scorer.parameters for scorer in subpolicy.scorers)
    catalogue = subpolicy.coding.catalogue
    described = [feature.name for feature in catalogue.coding.features] if catalogue else []
    return [
        ("features", _listed([feature.name for feature in subpolicy.coding.features]) or "none"),
        ("actions", _actions(subpolicy.coding.actions)),
        *([("described by", _listed(described))] if described else []),
        ("acting rule", subpolicy.describe_rule()),
        ("parameters", f"{count:,}" + (", with memory" if subpolicy.has_memory else "")),
    ]


def _actions(actions: Actions) -> str:
    if isinstance(actions, DiscreteActions):
        return _listed([spell(label) for label in actions.labels])
    if isinstance(actions, ContinuousActions):
        return _listed([f"{a:g}..{b:g}" for a, b in zip(actions.low, actions.high, strict=True)])
    return " × ".join(f"({_actions(space)})" for space in actions.spaces)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if names[12:] else "")
