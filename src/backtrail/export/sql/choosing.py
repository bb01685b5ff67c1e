"""An expression for the choice to which a regression gives the best score."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from backtrail.coding import Coding
from backtrail.export.sql.columns import DesignColumns, just_above
from backtrail.export.sql.syntax import cannot, case, number, total
from backtrail.regression import AdditiveModel, Forest

MOST_COLUMNS, MOST_CHOICES = 1600, 300
"""PostgreSQL selects 1,664 columns at most, and choices are compared in pairs."""
_SPLITTER = number(2**29 + 1)

Condition = Callable[[int, float, bool], str]
"""From a column, a threshold and whether the left side is meant."""


def best_choice(
    model: AdditiveModel, coding: Coding, choices: Sequence[str], allowed: Sequence[str] | None
) -> str:
    """`choices` holds a literal for each output, and `allowed` a condition. Ties go to the first."""
    design = DesignColumns(coding, model.lookups)
    trees = sum(len(forest.roots) for forest in model.forests)
    if allowed is None and trees <= 1 and not model.linear.any():
        return _by_rules(model, design, choices)
    if len(choices) > MOST_CHOICES:
        raise cannot(f"it scores {len(choices):,} actions, and the limit is {MOST_CHOICES}")
    scores = [f"score{place}" for place in range(len(choices))]
    layers = _layers(model, design, scores)
    flags = [f"allowed{place}" for place in range(len(allowed or ()))]
    layers[-1] |= zip(flags, allowed or (), strict=True)
    branches = []
    for place, score in enumerate(scores):
        beats = [f"{score} >= {later}" for later in scores[place + 1 :]]
        if flags:
            later = zip(beats, flags[place + 1 :], strict=True)
            beats = [flags[place], *(f"({beat} OR NOT {flag})" for beat, flag in later)]
        branches.append((total(beats, " AND "), choices[place]))
    choice = case(branches, "NULL") if flags else case(branches[:-1], choices[-1])
    return _nested([*layers, {"choice": choice}])


def _by_rules(model: AdditiveModel, design: DesignColumns, choices: Sequence[str]) -> str:
    """A constant or a single tree needs no scores, since each leaf's choice is known."""
    for forest in model.forests:
        for root in forest.roots:
            best = (model.intercept + forest.value @ forest.loadings).argmax(axis=1)
            return _tree(forest, root, design.condition, [choices[own] for own in best], "\n")
    return choices[int(model.intercept.argmax())]


def _layers(
    model: AdditiveModel, design: DesignColumns, scores: Sequence[str]
) -> list[dict[str, str]]:
    """Named expressions. Each layer reads the one before, and the last holds the scores."""
    linear = np.flatnonzero(model.linear.any(axis=1)).tolist()
    split = {int(c) for forest in model.forests for c in forest.column[~forest.is_leaf]}
    used = sorted(split.union(linear))
    coded = {f"x{c}": design.value(c) for c in used}
    rounded = {f"x{c}": _as_float32(f"x{c}") if design.is_scaled(c) else f"x{c}" for c in used}
    terms, weights = {f"x{c}": f"x{c}" for c in linear}, [model.linear[linear]]
    for place, forest in enumerate(model.forests):
        weights.append(forest.loadings)
        for term, values in enumerate(forest.value.T):
            leaves = [number(value) for value in values]
            trees = [_tree(forest, root, _coded_condition, leaves) for root in forest.roots]
            summed = total(trees or ["0"], "\n+ ")
            terms[f"trees{place}_{term}"] = f"CAST({summed} AS DOUBLE PRECISION)"
    if (width := max(len(coded), len(terms))) > MOST_COLUMNS:
        raise cannot(f"it needs {width:,} columns, and the limit is {MOST_COLUMNS:,}")
    last = {}
    for score, intercept, own in zip(scores, model.intercept, np.vstack(weights).T, strict=True):
        products = [f"{number(w)} * {term}" for term, w in zip(terms, own, strict=True) if w]
        last[score] = total([number(intercept), *products])
    return [layer for layer in (coded, rounded, terms, last) if layer]


def _as_float32(x: str) -> str:
    """Rounded as coded numbers are, by Veltkamp's splitting: SQLite has no such type."""
    return f"{x} * {_SPLITTER} - ({x} * {_SPLITTER} - {x})"


def _coded_condition(column: int, threshold: float, left: bool) -> str:
    return f"x{column} {'<=' if left else '>'} {number(just_above(threshold))}"


def _tree(
    forest: Forest, root: int, condition: Condition, leaves: Sequence[str], gap: str = " "
) -> str:
    """The larger side of each split goes on in the same CASE, since SQLite nests only about 15."""
    sizes, same = {}, {}
    nodes = [root]
    for node in nodes:
        nodes += [] if forest.is_leaf[node] else [forest.left[node], forest.right[node]]
    for node in reversed(nodes):
        if forest.is_leaf[node]:
            sizes[node], same[node] = 1, leaves[node]
        elif same[left := forest.left[node]] == same[right := forest.right[node]] != "":
            sizes[node], same[node] = 1, same[left]
        else:
            sizes[node], same[node] = sizes[left] + sizes[right], ""

    def written(node: int, gap: str) -> str:
        lines, inner = [], gap if gap == " " else f"{gap}  "
        while not same[node]:
            left, right = forest.left[node], forest.right[node]
            goes_left = sizes[left] <= sizes[right]
            when = condition(int(forest.column[node]), float(forest.threshold[node]), goes_left)
            lines.append(f"WHEN {when} THEN {written(left if goes_left else right, inner)}")
            node = right if goes_left else left
        if not lines:
            return same[node]
        return inner.join(["CASE", *lines, f"ELSE {same[node]}"]) + f"{gap}END"

    return written(root, gap)


def _nested(layers: Sequence[Mapping[str, str]]) -> str:
    """A subquery of one row. LIMIT keeps an engine from copying a layer into each use of it."""
    query = ""
    for place, layer in enumerate(layers):
        columns = ",\n".join(f"{expression} AS {own}" for own, expression in layer.items())
        source = f"\nFROM ({query} LIMIT 1) AS layer{place}" if query else ""
        query = f"SELECT\n{columns}{source}"
    return f"({query})"
