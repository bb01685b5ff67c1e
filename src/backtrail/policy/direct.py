"""A JAX function of small, fixed shapes, run as a list of NumPy calls.

For one row, handing the work to XLA's threads takes several times longer than the work itself.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
"""Operations that only wrap others."""

# fmt: off
_SAME: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs,
    "max": np.maximum, "min": np.minimum, "tanh": np.tanh, "log": np.log, "sqrt": np.sqrt,
    "square": np.square, "eq": np.equal, "ne": np.not_equal, "gt": np.greater, "lt": np.less,
    "ge": np.greater_equal, "le": np.less_equal, "and": np.bitwise_and, "or": np.bitwise_or,
    "expm1": np.expm1, "stop_gradient": np.asarray,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),
}
# fmt: on
_REDUCTIONS = {"reduce_sum": np.add, "reduce_max": np.maximum, "reduce_min": np.minimum}


class Unsupported(Exception):
    """The function uses an operation that is left to XLA."""


class Direct:
    """Takes and gives flat lists of arrays. Whatever depends on no input is worked out once."""

    def __init__(self, function: Callable[..., Any], *example: Any) -> None:
        traced = jax.make_jaxpr(function)(*example)
        self._inputs = len(traced.in_avals)
        self._values: list[Any] = [None] * self._inputs
        self._steps: list[tuple[Callable[..., Any], int, int | None, Sequence[int], int]] = []
        self._outputs = self._record(traced, range(self._inputs))

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        values = self._values.copy()
        values[: self._inputs] = arrays
        for function, first, second, rest, result in self._steps:
            if second is None:
                values[result] = function(values[first])
            elif not rest:
                values[result] = function(values[first], values[second])
            else:
                values[result] = function(values[first], values[second], *[values[i] for i in rest])
        return [values[place] for place in self._outputs]

    def _hold(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def _record(self, traced: Any, inputs: Sequence[int]) -> list[int]:
        jaxpr = getattr(traced, "jaxpr", traced)
        places = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
            places[variable] = self._hold(np.asarray(value, variable.aval.dtype))

        def place(variable: Any) -> int:
            dtype = variable.aval.dtype
            if isinstance(variable, Literal):
                return self._hold(np.asarray(variable.val, dtype))
            return places[variable]

        for equation in jaxpr.eqns:
            given, options = list(map(place, equation.invars)), equation.params
            if equation.primitive.name in CALLS:
                results = self._record(options.get("jaxpr") or options["call_jaxpr"], given)
            else:
                results = [self._step(function, given) for function in _translate(equation)]
            places |= zip(equation.outvars, results, strict=True)
        return list(map(place, jaxpr.outvars))

    def _step(self, function: Callable[..., Any], given: Sequence[int]) -> int:
        known = [self._values[place] for place in given]
        if all(value is not None for value in known):
            return self._hold(function(*known))
        result = self._hold(None)
        self._steps.append((function, given[0], given[1] if given[1:] else None, given[2:], result))
        return result


def _translate(equation: Any) -> list[Callable[..., Any]]:
    """One function for each result of the operation."""
    name, options = equation.primitive.name, equation.params
    given, result = [variable.aval for variable in equation.invars], equation.outvars[0].aval
    if name in _SAME:
        return [_SAME[name]]
    if name in _REDUCTIONS:
        return [partial(_REDUCTIONS[name].reduce, axis=options["axes"], dtype=result.dtype)]
    match name:
        case "div" if result.dtype.kind == "f":
            return [np.divide]
        case "dot_general" if (
            options["dimension_numbers"] == (((given[0].ndim - 1,), (0,)), ((), ()))
            and given[1].ndim <= 2
        ):
            return [np.dot]
        case "reshape" | "squeeze" if name == "squeeze" or options["dimensions"] is None:
            return [operator.methodcaller("reshape", result.shape)]
        case "broadcast_in_dim":
            sizes = dict(zip(options["broadcast_dimensions"], given[0].shape, strict=True))
            aligned = tuple(sizes.get(axis, 1) for axis in range(result.ndim))
            if aligned == result.shape:
                return [operator.methodcaller("reshape", aligned)]
            return [lambda x: np.broadcast_to(x.reshape(aligned), result.shape)]
        case "transpose":
            return [operator.methodcaller("transpose", options["permutation"])]
        case "convert_element_type":
            return [operator.methodcaller("astype", result.dtype)]
        case "concatenate":
            return [lambda *parts: np.concatenate(parts, options["dimension"])]
        case "select_n" if given[0].dtype == bool:
            return [lambda which, no, yes: np.where(which, yes, no)]
        case "iota":
            return [lambda: np.indices(result.shape, result.dtype)[options["dimension"]]]
        case "slice":
            steps = options["strides"] or [1] * result.ndim
            cuts = map(slice, options["start_indices"], options["limit_indices"], steps)
            return [operator.itemgetter(tuple(cuts))]
        case "split":
            stops, before = np.cumsum(options["sizes"]).tolist(), (slice(None),) * options["axis"]
            return [operator.itemgetter((*before, cut)) for cut in map(slice, [0, *stops], stops)]
        case "gather" if _is_lookup(given[0].shape, result.ndim, options):
            return [lambda table, codes: table.take(codes[..., 0], 0, mode="clip")]
    raise Unsupported(name)


def _is_lookup(table: tuple[int, ...], axes: int, options: Any) -> bool:
    rows = jax.lax.GatherDimensionNumbers((axes - 1,), (0,), (0,))
    return bool(options["dimension_numbers"] == rows and options["slice_sizes"] == (1, *table[1:]))
