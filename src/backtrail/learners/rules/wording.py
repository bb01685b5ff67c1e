"""A tree as rules, in the user's own columns, units and labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.coding import FIRST_CATEGORY, MISSING, UNKNOWN
from backtrail.episodes import Column
from backtrail.learners.rows import CodedRows
from backtrail.learners.rules.columns import coded, raw_numbers
from backtrail.learners.rules.growing import DEEPEST, leaves_of, shaped
from backtrail.policy import Component, Grid, Regression, Subpolicy
from backtrail.regression import AdditiveModel, weighted_sum
from backtrail.spec import DiscreteActions, Feature, Label, spell

ALWAYS = "always"
Describe = Callable[[Column], Mapping[str, Any]]
"""From the mask of a rule's rows to further facts about it."""


@dataclass(frozen=True)
class Conditions:
    """What is known of a row at one node of a tree."""

    ranges: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    """By column of the coded numbers: above the first, and at most the second."""
    levels: Mapping[int, Column] = field(default_factory=dict)
    """By category: which of its codes are possible."""


@dataclass(frozen=True, eq=False)
class Wording:
    tree: AdditiveModel
    rows: CodedRows
    options: Sequence[Label]

    def rules(self, chances: Column, describe: Describe) -> list[dict[str, Any]]:
        """One rule for each leaf. `chances` has shape (nodes, options)."""
        leaf, weight = leaves_of(self.tree, self.rows), self.rows.weight
        return [
            {
                "when": self._text(conditions),
                "action": self._action(chances[node]),
                "share": float(weight[leaf == node].sum() / weight.sum()),
                **describe(leaf == node),
            }
            for node, conditions in self._leaves(0, Conditions())
        ]

    def _leaves(self, node: int, known: Conditions) -> Iterator[tuple[int, Conditions]]:
        [forest] = self.tree.forests
        if forest.is_leaf[node]:
            yield node, known
            return
        column, threshold = int(forest.column[node]), float(forest.threshold[node])
        if column < self.tree.numbers:
            low, high = known.ranges.get(column, (-np.inf, np.inf))
            sides = [(low, min(high, threshold)), (max(low, threshold), high)]
            children = [replace(known, ranges={**known.ranges, column: side}) for side in sides]
        else:
            lookup = self.tree.lookups[column - self.tree.numbers]
            codes = np.arange(FIRST_CATEGORY + len(self._categories[lookup.category].categories))
            is_left = lookup.table[np.where(codes < len(lookup.table), codes, UNKNOWN)] <= threshold
            before = known.levels.get(lookup.category, True)
            children = [
                replace(known, levels={**known.levels, lookup.category: side & before})
                for side in (is_left, ~is_left)
            ]
        yield from self._leaves(int(forest.left[node]), children[0])
        yield from self._leaves(int(forest.right[node]), children[1])

    @cached_property
    def _categories(self) -> list[Feature]:
        return [feature for feature in self.rows.coding.features if feature.kind == "category"]

    @cached_property
    def _numbers(self) -> list[tuple[str, Feature, Column]]:
        """Each coded number's name, feature and logged values."""
        entries = [
            (f"{feature.name}[{entry}]" if feature.shape else feature.name, feature)
            for feature in self.rows.coding.numeric_features
            for entry in range(feature.size)
        ]
        return [(*entry, raw) for entry, raw in zip(entries, raw_numbers(self.rows), strict=True)]

    def _text(self, known: Conditions) -> str:
        count, flagged = len(self._numbers), self.rows.coding.flagged
        is_missing = {
            flagged[c - count]: low > 0 for c, (low, _) in known.ranges.items() if c >= count
        }
        parts = [self._among(category, levels) for category, levels in known.levels.items()]
        for column in dict.fromkeys(c if c < count else flagged[c - count] for c in known.ranges):
            name = self._numbers[column][0]
            if is_missing.get(column) or column not in known.ranges:
                parts.append(f"{name} is {'' if is_missing[column] else 'not '}missing")
                continue
            low, high = known.ranges[column]
            # A missing number is coded as 0, which is the mean.
            or_missing = column in flagged and column not in is_missing and low < 0 <= high
            parts.append(self._between(column, low, high) + " (or missing)" * or_missing)
        return " and ".join(parts) or ALWAYS

    def _between(self, column: int, low: float, high: float) -> str:
        name, feature, raw = self._numbers[column]
        distinct = np.unique(raw[~np.isnan(raw)])
        codes = coded(self.rows.coding, column, distinct)
        inside = distinct[(low < codes) & (codes <= high)]
        if len(inside) == 1 and set(distinct) <= {0, 1}:
            value = inside[0].item()
            return f"{name} is {spell(bool(value) if feature.kind == 'boolean' else value)}"
        if low == -np.inf:
            return f"{name} <= {self._in_units(column, high)}"
        if high == np.inf:
            return f"{name} > {self._in_units(column, low)}"
        return f"{self._in_units(column, low)} < {name} <= {self._in_units(column, high)}"

    def _in_units(self, column: int, threshold: float) -> str:
        """The shortest number that is coded as this threshold."""
        coding = self.rows.coding
        raw = coding.centre[column] + coding.scale[column] * threshold
        rounded = [0.0, *(float(f"{raw:.{digits}g}") for digits in range(1, 17))]
        return spell(next((x for x in rounded if coded(coding, column, x) == threshold), raw))

    def _among(self, category: int, possible: Column) -> str:
        feature = self._categories[category]
        names = ["", "missing", *(f'"{level}"' for level in feature.categories)]
        # Levels that were never seen cannot be listed, so their side is worded by the other.
        listed = possible != possible[UNKNOWN]
        listed[MISSING] &= (self.rows.categories[:, category] == MISSING).any()
        levels = [names[code] for code in np.flatnonzero(listed)] or ["missing"]
        one, several = ("not ", "none of ") if possible[UNKNOWN] else ("", "one of ")
        return f"{feature.name} is {one if len(levels) == 1 else several}{', '.join(levels)}"

    def _action(self, chances: Column) -> Any:
        """The label or dose itself, or text where it is drawn at random."""
        options = self.options
        if chances.max() > 1 - 1e-9:
            return options[int(chances.argmax())]
        drawn = np.argsort(-chances, kind="stable")[: np.count_nonzero(chances)]
        return "at random: " + ", ".join(f"{spell(options[k])} {chances[k]:.1%}" for k in drawn)


def rules_of(
    subpolicy: Subpolicy, rows: CodedRows, describe: Describe = lambda _: {}
) -> list[dict[str, Any]] | None:
    """The rules by which it acts, exploration aside. None unless it is one tree, or a constant."""
    parts = [(each.share, _priced_model(each)) for each in subpolicy.components]
    models = [model for _, model in parts if model is not None and not model.linear.any()]
    trees = [replace(model, forests=(one,)) for model in models for one in model.forests]
    if len(models) < len(parts) or len({_shape(tree) for tree in trees}) > 1:
        return None
    tree = trees[0] if trees else shaped(None, [], models[0].numbers)
    if len(tree.forests[0].roots) > 1 or tree.forests[0].depth > DEEPEST:
        return None
    chances = np.zeros((len(tree.forests[0].value), models[0].outputs))
    for (share, _), model in zip(parts, models, strict=True):
        leaves = sum(forest.value @ forest.loadings for forest in model.forests)
        chances[np.arange(len(chances)), np.argmax(model.intercept + leaves, axis=-1)] += share
    return Wording(tree, rows, _options(subpolicy)).rules(chances, describe)


def _priced_model(component: Component) -> AdditiveModel | None:
    scorer = component.scorer.scorer if isinstance(component.scorer, Grid) else component.scorer
    scorers = [scorer] if component.offsets is None else [scorer, component.offsets]
    models = [each.model for each in scorers if isinstance(each, Regression)]
    if component.sample or len(models) < len(scorers):
        return None
    return weighted_sum((1, model) for model in models)


def _shape(tree: AdditiveModel) -> tuple[bytes, ...]:
    [forest] = tree.forests
    tables = (lookup.table for lookup in tree.lookups)
    return tuple(x.tobytes() for x in (forest.column, forest.threshold, forest.left, *tables))


def _options(subpolicy: Subpolicy) -> Sequence[Label]:
    """Its labels, or the doses of its grid."""
    actions, scorer = subpolicy.coding.actions, subpolicy.components[0].scorer
    if isinstance(actions, DiscreteActions):
        return actions.labels
    assert isinstance(scorer, Grid)
    layout = subpolicy.rule.layout
    return [float(f"{dose:.6g}") for dose in (layout.middle + layout.half * scorer.points)[:, 0]]


def as_lines(rules: list[dict[str, Any]]) -> list[str]:
    """For a terminal."""
    return [
        f"{'Always' if rule['when'] == ALWAYS else 'If ' + rule['when']}: "
        f"{spell(rule['action'])} ({rule['share']:.0%} of decisions)"
        + (f". Here the policy picks {rule['picks']}." if rule.get("picks") else "")
        for rule in rules
    ]
