"""The inputs of a policy with an action table: each candidate's label and features."""

from collections.abc import Sequence

import numpy as np

from backtrail.coding import KNOWN, Catalogue
from backtrail.export.onnx.features import code_features, declare_features
from backtrail.export.onnx.graph import CANDIDATES, Graph
from backtrail.export.onnx.tracing import Value
from backtrail.policy.decisions import label_array
from backtrail.spec import spell

PREFIX = "candidates."


class Candidates:
    """All rows of a batch share them. Labels are int64 if the policy's are, and otherwise text."""

    def __init__(self, graph: Graph, catalogues: Sequence[Catalogue]) -> None:
        self._graph, table = graph, catalogues[0].table
        dtype = np.int64 if label_array(table.labels).dtype == np.int64 else np.str_
        self.labels = Value(
            graph.input(PREFIX + table.key, dtype, (), CANDIDATES), (CANDIDATES,), dtype
        )
        codings = [catalogue.coding for catalogue in catalogues]
        self.features = list({f.name: f for coding in codings for f in coding.features}.values())
        self._given = declare_features(graph, self.features, codings, PREFIX, CANDIDATES)
        named = {table.key: self.labels} | self._given
        self.inputs = {PREFIX + name: value.name for name, value in named.items()}

    def coded(self, catalogue: Catalogue) -> dict[str, Value]:
        """What `Catalogue.inputs` gives."""
        graph = self._graph
        places = {spell(label): place for place, label in enumerate(catalogue.trained)}
        known = graph.look_up(graph.cast(self.labels.name, np.str_), places, -1)
        coded = code_features(graph, catalogue.coding, self._given, True, CANDIDATES)
        return coded | {KNOWN: Value(graph.cast(known, np.int32), (CANDIDATES,), np.int32)}
