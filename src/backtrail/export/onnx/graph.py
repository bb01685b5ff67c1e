"""An ONNX graph under construction, whose first axis is a batch of any size."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from backtrail._version import __version__

OPSET, ML_OPSET, IR_VERSION = 18, 2, 8
"""Old enough for runtimes from 2023 on."""

BATCH, CANDIDATES = 1_000_003, 999_983
"""The numbers of rows and candidates with which JAX traces: large primes, so that their multiples
stand for them. A symbolic size would break any encoder that calls `len`.
"""
_AXES = {BATCH: "batch", CANDIDATES: "candidates"}


def varies(size: int) -> bool:
    """Whether a dimension depends on the number of rows or candidates."""
    return size > 0 and any(size % prime == 0 for prime in _AXES)


def element_type(dtype: Any) -> int:
    if np.dtype(dtype).kind in "OU":
        return int(onnx.TensorProto.STRING)
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Graph:
    """Values are names. `graph("Add", a, b)` adds a node and gives the name of its result."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._numbers = count()
        self._sizes: dict[int, str] = {}

    def __call__(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Inputs that are not names become constants."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        result = f"/{operator}_{next(self._numbers)}"
        self._nodes.append(
            helper.make_node(operator, names, [result], name or result, **attributes)
        )
        return result

    def constant(self, value: Any) -> str:
        name = f"/constant_{next(self._numbers)}"
        self._constants[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    def input(self, name: str, dtype: Any, shape: Sequence[int] = (), count: int = BATCH) -> str:
        """Its name gets underscores if a feature has taken it."""
        name = self._free(name)
        axes = [_AXES.get(size, size) for size in (count, *shape)]
        self._inputs.append(helper.make_tensor_value_info(name, element_type(dtype), axes))
        if count not in self._sizes:
            self._sizes[count] = self("Shape", name, end=1)
        return name

    def output(self, name: str, value: str, dtype: Any, shape: Sequence[int] = ()) -> str:
        name = self._free(name)
        self._nodes.append(helper.make_node("Identity", [value], [name], f"/output_{name}"))
        axes = [_AXES.get(size, size) for size in (BATCH, *shape)]
        self._outputs.append(helper.make_tensor_value_info(name, element_type(dtype), axes))
        return name

    def _free(self, name: str) -> str:
        while any(name == value.name for value in self._inputs + self._outputs):
            name += "_"
        return name

    def cast(self, value: str, dtype: Any) -> str:
        return self("Cast", value, to=element_type(dtype))

    def shape(self, dimensions: Sequence[Any]) -> str:
        """A shape as a value, which follows the real numbers of rows and candidates."""
        fixed, scales = np.array(dimensions, np.int64), []
        for prime, real in self._sizes.items():
            while (has := (fixed % prime == 0) & (fixed != 0)).any():
                fixed = np.where(has, fixed // prime, fixed)
                scales.append(self("Where", has, real, 1))
        return reduce(partial(self, "Mul"), scales, self.constant(fixed))

    def reshape(self, value: str, dimensions: Sequence[Any]) -> str:
        if 0 not in dimensions and sum(varies(size) for size in dimensions) <= 1:
            # A constant shape lets the runtime merge and drop reshapes.
            sizes = np.array([-1 if varies(size) else size for size in dimensions], np.int64)
            return self("Reshape", value, sizes)
        return self("Reshape", value, self.shape(dimensions), allowzero=1)

    def filled(self, value: Any, dimensions: Sequence[Any]) -> str:
        return self("Expand", np.asarray(value), self.shape(dimensions))

    def look_up(self, text: str, table: Mapping[str, int], default: int) -> str:
        return self(
            "LabelEncoder",
            text,
            domain="ai.onnx.ml",
            keys_strings=list(table),
            values_int64s=list(table.values()),
            default_int64=default,
        )

    def require(self, holds: str, name: str) -> str:
        """Zeros where a condition holds. Where not, the runtime raises an error that quotes `name`."""
        return self(
            "Gather", np.zeros(1, np.int64), self.cast(self("Not", holds), np.int64), name=name
        )

    def model(self, metadata: Mapping[str, str]) -> onnx.ModelProto:
        """Without the nodes and constants that no output needs."""
        needed, nodes = {output.name for output in self._outputs}, []
        for node in reversed(self._nodes):
            if node.output[0] in needed:
                needed.update(node.input)
                nodes.append(node)
        constants = [tensor for name, tensor in self._constants.items() if name in needed]
        opsets = [helper.make_opsetid("", OPSET)]
        if any(node.domain for node in nodes):
            opsets.append(helper.make_opsetid("ai.onnx.ml", ML_OPSET))
        model = helper.make_model(
            helper.make_graph(nodes[::-1], "policy", self._inputs, self._outputs, constants),
            opset_imports=opsets,
            ir_version=IR_VERSION,
            producer_name="backtrail",
            producer_version=__version__,
        )
        helper.set_model_props(model, dict(metadata))
        return model
