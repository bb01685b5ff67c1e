"""A JAX function as ONNX nodes, operation by operation, so that users' own encoders export too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_letters
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from backtrail.export.onnx.graph import CANDIDATES, Graph, varies
from backtrail.spec import PolicyError


@dataclass(frozen=True)
class Value:
    """A value of the graph, as JAX is to see it."""

    name: str
    shape: tuple[Any, ...]
    dtype: Any


def trace(graph: Graph, function: Callable[[Any], Any], inputs: Any) -> Any:
    """Add `function` to the graph. Its argument and result are trees of `Value`."""
    abstract = jax.tree.map(lambda value: jax.ShapeDtypeStruct(value.shape, value.dtype), inputs)
    try:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(abstract)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise PolicyError(
            "The ONNX export cannot follow this policy's scorer, which hands its inputs to NumPy or "
            "to Python. Write it with operators and array methods, or use `backtrail serve`."
        ) from error
    outputs = _emit(graph, traced, jax.tree.leaves(inputs))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _emit(graph: Graph, traced: Any, inputs: Sequence[Value]) -> list[Value]:
    jaxpr = getattr(traced, "jaxpr", traced)
    constants = [_constant(graph, values) for values in getattr(traced, "consts", ())]
    names = dict(zip(jaxpr.constvars, constants, strict=True))
    names |= {variable: value.name for variable, value in zip(jaxpr.invars, inputs, strict=True)}

    def read(variable: Any) -> Value:
        shape, dtype = variable.aval.shape, variable.aval.dtype
        if isinstance(variable, Literal):
            return Value(_constant(graph, np.asarray(variable.val, dtype)), shape, dtype)
        return Value(names[variable], shape, dtype)

    for equation in jaxpr.eqns:
        results = _translate(graph, equation, [read(variable) for variable in equation.invars])
        names |= zip(
            equation.outvars, [results] if isinstance(results, str) else results, strict=True
        )
    return [read(variable) for variable in jaxpr.outvars]


def _constant(graph: Graph, given: Any) -> str:
    values = np.asarray(given)
    values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
    if values.shape == () and values == CANDIDATES:  # As in a mean over them.
        return graph.cast(graph.reshape(graph.shape([CANDIDATES]), ()), values.dtype)
    if not any(map(varies, values.shape)):
        return graph.constant(values)
    one_row = values[tuple(slice(1 if varies(size) else None) for size in values.shape)]
    if (values != one_row).any():
        raise _unsupported("NumPy constant that differs from row to row")
    return graph.filled(one_row, values.shape)


_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
"""Operations that only wrap others."""
# fmt: off
_SAME = {
    "abs": "Abs", "add": "Add", "add_any": "Add", "and": "And", "atan": "Atan", "ceil": "Ceil",
    "copy": "Identity", "cos": "Cos", "cosh": "Cosh", "div": "Div", "eq": "Equal", "erf": "Erf",
    "exp": "Exp", "floor": "Floor", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual",
    "log": "Log", "logistic": "Sigmoid", "lt": "Less", "max": "Max", "min": "Min", "mul": "Mul",
    "name": "Identity", "neg": "Neg", "not": "Not", "or": "Or", "pow": "Pow", "round": "Round",
    "sign": "Sign", "sin": "Sin", "sinh": "Sinh", "sqrt": "Sqrt", "stop_gradient": "Identity",
    "sub": "Sub", "tan": "Tan", "tanh": "Tanh", "xor": "Xor", "device_put": "Identity",
}
_REDUCTIONS = {
    "reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin",
    "reduce_prod": "ReduceProd", "reduce_or": "ReduceMax", "reduce_and": "ReduceMin",
}
# fmt: on


def _translate(graph: Graph, equation: Any, inputs: list[Value]) -> str | list[str]:
    primitive, options = equation.primitive.name, equation.params
    result = equation.outvars[0].aval if equation.outvars else None
    if primitive in ("and", "or", "xor", "not") and inputs[0].dtype != bool:
        return graph(f"Bitwise{_SAME[primitive]}", *(value.name for value in inputs))
    if primitive in _SAME:
        return graph(_SAME[primitive], *(value.name for value in inputs))
    if primitive in _CALLS:
        body = options["jaxpr"] if "jaxpr" in options else options["call_jaxpr"]
        return [value.name for value in _emit(graph, body, inputs)]
    if primitive in _REDUCTIONS:
        return _reduce(graph, _REDUCTIONS[primitive], inputs[0], options["axes"])
    if primitive in _STRUCTURED:
        return _STRUCTURED[primitive](graph, inputs, result, options)
    if inputs and (name := _compound(graph, primitive, inputs, result, options)):
        return name
    raise _unsupported(primitive)


def _unsupported(operation: str) -> PolicyError:
    return PolicyError(
        f"This policy's model uses the JAX operation {operation!r}, which the ONNX export cannot "
        "translate. Write the model without it, or run the policy with `backtrail serve`."
    )


def _compound(
    graph: Graph, primitive: str, inputs: list[Value], result: Any, options: Any
) -> str | None:
    x, names, one = inputs[0].name, [value.name for value in inputs], np.ones((), inputs[0].dtype)
    match primitive:
        case "ne":
            return graph("Not", graph("Equal", *names))
        case "rsqrt":
            return graph("Reciprocal", graph("Sqrt", x))
        case "square":
            return graph("Mul", x, x)
        case "integer_pow":
            return graph("Pow", x, one * options["y"])
        case "log1p":
            return graph("Log", graph("Add", x, one))
        case "expm1":
            return graph("Sub", graph("Exp", x), one)
        case "erfc":
            return graph("Sub", one, graph("Erf", x))
        case "rem":
            return graph("Mod", *names, fmod=1)
        case "is_finite":
            return graph("Not", graph("Or", graph("IsNaN", x), graph("IsInf", x)))
        case "clamp":
            return graph("Min", graph("Max", names[1], names[0]), names[2])
        case "convert_element_type":
            return graph.cast(x, result.dtype)
        case "reshape" | "squeeze" if options.get("dimensions") is None or primitive == "squeeze":
            return graph.reshape(x, result.shape)
        case "transpose":
            return _transpose(graph, x, options["permutation"])
        case "concatenate":
            return graph("Concat", *names, axis=options["dimension"])
        case "stack":
            axis = options["axis"]
            return graph("Concat", *(graph("Unsqueeze", name, [axis]) for name in names), axis=axis)
        case "argmax" | "argmin":
            source = graph.cast(x, np.int32) if inputs[0].dtype == bool else x
            operator = "ArgMax" if primitive == "argmax" else "ArgMin"
            found = graph(operator, source, axis=options["axes"][0], keepdims=0)
            return graph.cast(found, result.dtype)
        case "cumsum":
            return graph("CumSum", x, options["axis"], reverse=int(options["reverse"]))
        case "rev":
            axes = list(options["dimensions"])
            return graph(
                "Slice", x, [-1] * len(axes), [-(2**62)] * len(axes), axes, [-1] * len(axes)
            )
    return None


def _transpose(graph: Graph, name: str, order: Sequence[int]) -> str:
    order = [int(axis) for axis in order]
    return name if order == sorted(order) else graph("Transpose", name, perm=order)


def _reduce(graph: Graph, operator: str, value: Value, axes: Sequence[int]) -> str:
    if not axes:
        return value.name
    if value.dtype != bool:
        return graph(operator, value.name, list(axes), keepdims=0)
    return graph.cast(
        graph(operator, graph.cast(value.name, np.int32), list(axes), keepdims=0), bool
    )


def _broadcast(graph: Graph, inputs: list[Value], result: Any, options: Any) -> str:
    sizes = dict(zip(options["broadcast_dimensions"], inputs[0].shape, strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(result.ndim))
    name = graph.reshape(inputs[0].name, aligned)
    return name if aligned == result.shape else graph("Expand", name, graph.shape(result.shape))


def _iota(graph: Graph, inputs: list[Value], result: Any, options: Any) -> str:
    axis = options["dimension"]
    size = graph.reshape(graph.shape([result.shape[axis]]), ())
    counted = Value(
        graph.cast(graph("Range", 0, size, 1), result.dtype), (result.shape[axis],), result.dtype
    )
    return _broadcast(graph, [counted], result, {"broadcast_dimensions": (axis,)})


def _select(graph: Graph, inputs: list[Value], result: Any, options: Any) -> str:
    if inputs[0].dtype != bool:
        raise _unsupported("select_n among more than two values")
    which, no, yes = (value.name for value in inputs)
    if result.dtype == bool:  # Runtimes have no Where for booleans.
        return graph("Or", graph("And", which, yes), graph("And", graph("Not", which), no))
    return graph("Where", which, yes, no)


def _slice(graph: Graph, inputs: list[Value], result: Any, options: Any) -> str:
    starts, stops = graph.shape(options["start_indices"]), graph.shape(options["limit_indices"])
    steps = list(options["strides"] or [1] * result.ndim)
    return graph("Slice", inputs[0].name, starts, stops, list(range(result.ndim)), steps)


def _dynamic_slice(graph: Graph, inputs: list[Value], result: Any, options: Any) -> str:
    asked = graph("Concat", *(graph.reshape(start.name, (1,)) for start in inputs[1:]), axis=0)
    sizes = graph.shape(result.shape)
    room = graph("Sub", graph.shape(inputs[0].shape), sizes)
    starts = graph("Min", graph("Max", graph.cast(asked, np.int64), 0), room)
    return graph("Slice", inputs[0].name, starts, graph("Add", starts, sizes))


def _split(graph: Graph, inputs: list[Value], result: Any, options: Any) -> list[str]:
    parts, start = [], 0
    for size in options["sizes"]:
        bounds = graph.shape([start]), graph.shape([start + size])
        parts.append(graph("Slice", inputs[0].name, *bounds, [options["axis"]]))
        start += size
    return parts


def _unstack(graph: Graph, inputs: list[Value], result: Any, options: Any) -> list[str]:
    axis = options["axis"]
    return [graph("Gather", inputs[0].name, i, axis=axis) for i in range(inputs[0].shape[axis])]


def _pad(graph: Graph, inputs: list[Value], result: Any, options: Any) -> str:
    before, after, between = zip(*options["padding_config"], strict=True)
    if any(between):
        raise _unsupported("pad between entries")
    return graph("Pad", inputs[0].name, [*before, *after], inputs[1].name)


def _dot(graph: Graph, inputs: list[Value], result: Any, options: Any) -> str:
    (left_sum, right_sum), (left_batch, right_batch) = options["dimension_numbers"]
    left, right = (
        v.name if v.dtype == result.dtype else graph.cast(v.name, result.dtype) for v in inputs
    )
    left_axes, right_axes = (range(len(value.shape)) for value in inputs)
    left_free = [axis for axis in left_axes if axis not in (*left_sum, *left_batch)]
    right_free = [axis for axis in right_axes if axis not in (*right_sum, *right_batch)]
    if not left_batch and len(left_sum) == len(right_free) == 1:
        left = _transpose(graph, left, [*left_free, *left_sum])
        return graph("MatMul", left, _transpose(graph, right, [*right_sum, *right_free]))
    shared = dict(zip((*right_sum, *right_batch), (*left_sum, *left_batch), strict=True))
    on_right = [shared.get(axis, len(left_axes) + axis) for axis in right_axes]
    kept = [*left_batch, *left_free, *(on_right[axis] for axis in right_free)]
    terms = ["".join(ascii_letters[i] for i in axes) for axes in (left_axes, on_right, kept)]
    return graph("Einsum", left, right, equation=f"{terms[0]},{terms[1]}->{terms[2]}")


def _convolve(graph: Graph, inputs: list[Value], result: Any, options: Any) -> str:
    if max(options["lhs_dilation"]) > 1 or options["batch_group_count"] > 1:
        raise _unsupported("transposed convolution")
    image_axes, kernel_axes, result_axes = options["dimension_numbers"]
    before, after = zip(*options["padding"], strict=True)
    convolved = graph(
        "Conv",
        _transpose(graph, inputs[0].name, image_axes),
        _transpose(graph, inputs[1].name, kernel_axes),
        strides=list(options["window_strides"]),
        pads=[*before, *after],
        dilations=list(options["rhs_dilation"]),
        group=options["feature_group_count"],
    )
    return _transpose(graph, convolved, np.argsort(result_axes).tolist())


def _gather(graph: Graph, inputs: list[Value], result: Any, options: Any) -> str:
    """Whole slices picked along one axis, as in an embedding or `x[:, indices]`, or entries of each row."""
    (table, indices), numbers = inputs, options["dimension_numbers"]
    axis = numbers.start_index_map[0]
    if numbers.operand_batching_dims == (0,) and len(table.shape) == result.ndim == 2:
        picks = graph.cast(graph.reshape(indices.name, result.shape), np.int64)
        return graph("GatherElements", table.name, picks, axis=1)
    whole = tuple(1 if place == axis else size for place, size in enumerate(table.shape))
    if (
        len(numbers.start_index_map) > 1
        or numbers.operand_batching_dims
        or tuple(options["slice_sizes"]) != whole
    ):
        raise _unsupported("gather along several axes")
    picks = graph.cast(graph.reshape(indices.name, indices.shape[:-1]), np.int64)
    last = graph("Sub", graph.reshape(graph.shape([table.shape[axis]]), ()), 1)
    picked = graph("Gather", table.name, graph("Min", graph("Max", picks, 0), last), axis=axis)
    # ONNX puts the axes of the indices where the picked axis was; JAX says where slices go.
    count = len(indices.shape) - 1
    sliced = [place for place in range(len(whole)) if place not in numbers.collapsed_slice_dims]
    picked = _transpose(
        graph,
        picked,
        [*range(axis, axis + count), *range(axis), *range(axis + count, count + len(whole) - 1)],
    )
    picked = graph.reshape(picked, (*indices.shape[:-1], *(whole[place] for place in sliced)))
    places = [place for place in range(result.ndim) if place not in numbers.offset_dims]
    return _transpose(graph, picked, np.argsort([*places, *numbers.offset_dims]).tolist())


def _scan(graph: Graph, inputs: list[Value], result: Any, options: Any) -> list[str]:
    """Unrolled: a recurrent encoder takes one step per decision."""
    fixed, carried, length = options["num_consts"], options["num_carry"], options["length"]
    if varies(length) or not length:
        raise _unsupported("scan over the batch")
    carry, steps = inputs[fixed : fixed + carried], {}
    for step in reversed(range(length)) if options["reverse"] else range(length):
        sliced = [
            Value(graph("Gather", value.name, step, axis=0), value.shape[1:], value.dtype)
            for value in inputs[fixed + carried :]
        ]
        outputs = _emit(graph, options["jaxpr"], [*inputs[:fixed], *carry, *sliced])
        carry = outputs[:carried]
        steps[step] = [graph("Unsqueeze", value.name, [0]) for value in outputs[carried:]]
    stacked = zip(*(steps[step] for step in range(length)), strict=True)
    return [value.name for value in carry] + [graph("Concat", *parts, axis=0) for parts in stacked]


_STRUCTURED: dict[str, Callable[[Graph, list[Value], Any, Any], str | list[str]]] = {
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolve,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "scan": _scan,
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
}
