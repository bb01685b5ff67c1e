"""The graph's inputs for raw features, and the nodes that code them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from backtrail.coding import CATEGORIES, CLIP, IMAGE, MISSING, NUMBERS, UNKNOWN, FeatureCoding
from backtrail.export.onnx.graph import BATCH, Graph
from backtrail.export.onnx.tracing import Value
from backtrail.spec import Feature

_FLOAT32_REACH = 4096
"""Up to this many deviations from zero, float32 keeps a value to a four-thousandth of one."""
_ROUNDING, _MOST_ERROR = np.float32(2**-24), np.float32(4 * _FLOAT32_REACH)
_TYPES: dict[str, Any] = {"category": np.str_, "image": np.uint8}


def declare_features(
    graph: Graph,
    features: Sequence[Feature],
    codings: Sequence[FeatureCoding],
    prefix: str = "",
    count: int = BATCH,
) -> dict[str, Value]:
    """One input per feature, as float32 unless that would blur it for one of the codings."""
    precise = {name for coding in codings for name in _needing_doubles(coding)}
    inputs = {}
    for feature in features:
        name, shape = feature.name, feature.shape
        dtype = _TYPES.get(feature.kind, np.float64 if name in precise else np.float32)
        inputs[name] = Value(
            graph.input(prefix + name, dtype, shape, count), (count, *shape), dtype
        )
    return inputs


def _needing_doubles(coding: FeatureCoding) -> list[str]:
    centre, scale = np.abs(coding.centre), np.array(coding.scale)
    coarse = (centre > _FLOAT32_REACH * scale) | (scale > 1e30) | (scale < 1e-30)
    owners = [feature.name for feature in coding.numeric_features for _ in range(feature.size)]
    return [name for name, lost in zip(owners, coarse, strict=True) if lost]


def code_features(
    graph: Graph,
    coding: FeatureCoding,
    inputs: Mapping[str, Value],
    has_trees: bool,
    count: int = BATCH,
) -> dict[str, Value]:
    """What `FeatureCoding.encode` gives."""
    width = len(coding.centre) + len(coding.flagged)
    numbers = (
        _numbers(graph, coding, inputs, has_trees)
        if width
        else graph.filled(np.float32(0), (count, 0))
    )
    coded = {NUMBERS: Value(numbers, (count, width), np.float32)}
    if codes := [
        graph("Unsqueeze", graph.look_up(inputs[name].name, {"": MISSING} | known, UNKNOWN), [1])
        for name, known in coding.vocabularies.items()
    ]:
        joined = graph.cast(graph("Concat", *codes, axis=1), np.int32)
        coded[CATEGORIES] = Value(joined, (count, len(codes)), np.int32)
    return coded | {IMAGE + f.name: inputs[f.name] for f in coding.features if f.kind == "image"}


def _numbers(
    graph: Graph, coding: FeatureCoding, inputs: Mapping[str, Value], has_trees: bool
) -> str:
    features = coding.numeric_features
    dtype = np.result_type(*(inputs[feature.name].dtype for feature in features)).type
    parts = []
    for feature in features:
        given = inputs[feature.name]
        part = graph.reshape(given.name, (given.shape[0], size := int(np.prod(given.shape[1:]))))
        if size > feature.size:
            part = graph("Slice", part, [0], [feature.size], [1])
        parts.append(part if given.dtype == dtype else graph.cast(part, dtype))
    values = graph("Concat", *parts, axis=1)
    missing = graph("IsNaN", values)
    centred = graph("Sub", values, np.array(coding.centre, dtype))
    scaled = graph.cast(graph("Div", centred, np.array(coding.scale, dtype)), np.float32)
    if has_trees:
        # A tree's threshold is often a logged value, which rounding must not lift over it.
        coarse = [inputs[f.name].dtype == np.float32 for f in features for _ in range(f.size)]
        blur = 2 * np.abs(coding.centre) / coding.scale * coarse
        error = graph(
            "Add", graph("Mul", graph("Abs", scaled), np.float32(6)), blur.astype(np.float32)
        )
        scaled = graph("Sub", scaled, graph("Mul", graph("Min", error, _MOST_ERROR), _ROUNDING))
    clipped = graph("Clip", scaled, np.float32(-CLIP), np.float32(CLIP))
    numbers = graph("Where", missing, np.float32(0), clipped)
    if not coding.flagged:
        return numbers
    flags = graph("Gather", graph.cast(missing, np.float32), list(coding.flagged), axis=1)
    return graph("Concat", numbers, flags, axis=1)
