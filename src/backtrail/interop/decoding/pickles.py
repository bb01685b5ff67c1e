"""Pickles that hold only NumPy arrays and plain containers.

A name in a pickle is looked up in one small table of our own functions, and is never imported, so
no file can make this call anything else.
"""

import io
import math
import pickle
import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from backtrail.interop.decoding.damage import Unreadable
from backtrail.spec.limits import MAX_CELL_BYTES, MAX_NESTING

_ALLOWED_OPCODES = re.compile(
    r"""PROTO | FRAME | STOP | MARK | MEMOIZE | (LONG_)?BIN(GET|PUT) | (STACK_)?GLOBAL | REDUCE
    | BUILD | NONE | NEW(TRUE|FALSE) | BININT[12]? | LONG1 | BINFLOAT | BYTEARRAY8
    | (SHORT_)?BIN(UNICODE|BYTES)8? | EMPTY_(TUPLE|LIST|DICT) | TUPLE[123]? | APPENDS? | SETITEMS?""",
    re.VERBOSE,
)
_ALLOWED = {code.name for code in pickletools.opcodes if _ALLOWED_OPCODES.fullmatch(code.name)}
_PLAIN_DTYPE = re.compile(r"b1|[iu][1248]|f[248]|U[1-9]\d{0,5}|O[48]")


def unpickle(data: bytes) -> Any:
    """The value in a pickle of protocol 3 to 5.

    Arrays are read-only views of `data`, NumPy scalars are arrays without axes, and arrays of
    objects are lists.
    """
    program, buffers = _screened(data)
    value = _Unpickler(io.BytesIO(program), buffers=buffers).load()
    # References let a small pickle describe a huge or endless value, so its growth is counted.
    return _finish(value, _Budget(values=16 * len(data), size=MAX_CELL_BYTES), 0)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        full_name = f"{module}.{name}"
        builder = _BUILDERS.get(full_name.replace("numpy._core.", "numpy.core."))
        if builder is None:
            raise _refusal(f"names {full_name[:100]!r}")
        # A pickle may set attributes on what it is given, so it gets a function of its own.
        return lambda *arguments: builder(*arguments)


def _screened(data: bytes) -> tuple[bytes, list[memoryview]]:
    """The pickle with its bytes moved out of band, and those bytes as views of `data`.

    Without calling anything, a pickle can have Python hash a tuple of any depth as a key, or make
    room for any number of references. So the kinds of value on its stack are followed first.
    """
    pieces, buffers = [], []
    stack: list[str] = []
    memo: dict[int, str] = {}
    operations = list(pickletools.genops(data))
    starts = [start or 0 for *_, start in operations]
    for (opcode, argument, start), end in zip(operations, [*starts[1:], len(data)], strict=True):
        if opcode.name not in _ALLOWED:
            raise _refusal(f"uses the pickle opcode {opcode.name}")
        _follow(opcode, argument, stack, memo)
        if isinstance(argument, bytes | bytearray):
            buffers.append(memoryview(data)[end - len(argument) : end])
            pieces.append(pickle.NEXT_BUFFER)
        elif opcode.name != "FRAME":  # Frames are optional, and their lengths no longer hold.
            pieces.append(data[start:end])
    return b"".join(pieces), buffers


def _follow(opcode: Any, argument: Any, stack: list[str], memo: dict[int, str]) -> None:
    """Do to the names of types what the opcode will do to values."""
    if opcode.name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
        if (argument or 0) > len(memo) + 1:
            raise ValueError("its references skip numbers")
        memo[len(memo) if argument is None else argument] = stack[-1]
    elif opcode.name in ("BINGET", "LONG_BINGET"):
        stack.append(memo[argument])
    else:
        taken = []
        for wanted in reversed(opcode.stack_before):
            while wanted is pickletools.stackslice and stack[-1] != "mark":
                taken.append(stack.pop())
            if wanted is not pickletools.stackslice and (kind := stack.pop()) != "mark":
                taken.append(kind)
        keys = taken[1::2] if opcode.name.startswith("SETITEM") else []
        if not set(keys) <= {"str", "int", "bool"}:
            raise _refusal("has a key that is neither text nor a whole number")
        stack += [kind.name for kind in opcode.stack_after]


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not _PLAIN_DTYPE.fullmatch(code):
            raise _refusal(f"holds an array of type {code[:20]!r}")
        self.dtype = np.dtype("O" if code[0] == "O" else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[1] in ("<", ">"):
            self.dtype = self.dtype.newbyteorder(state[1])


class _LateArray:
    """An array whose content follows in a BUILD."""

    value: Any

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, content = state
        if dtype.dtype.kind != "O":
            self.value = _from_buffer(content, dtype, shape, "F" if fortran else "C")
            return
        if len(shape) > MAX_NESTING or not 0 < math.prod(map(int, shape)) == len(content):
            raise ValueError("an array of objects does not fit its shape")
        for width in shape[:0:-1]:
            content = [content[start : start + width] for start in range(0, len(content), width)]
        self.value = content


def _from_buffer(
    buffer: memoryview, dtype: _Dtype, shape: tuple[int, ...], order: Any, axes: Any = None
) -> Any:
    flat = np.frombuffer(buffer, dtype.dtype)
    return flat.reshape(shape).transpose(axes) if order == "K" else flat.reshape(shape, order=order)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _LateArray,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy.core.multiarray._reconstruct": _LateArray,
    "numpy.core.multiarray.scalar": lambda dtype, buffer: _from_buffer(buffer, dtype, (), "C"),
    "ray.cloudpickle.cloudpickle_fast._numpy_frombuffer": _from_buffer,
    "collections.OrderedDict": lambda: {},  # noqa: PIE807 - `dict` would take arguments
}


@dataclass
class _Budget:
    values: int
    size: int


def _finish(value: Any, budget: _Budget, depth: int) -> Any:
    if isinstance(value, _LateArray):
        return _finish(value.value, budget, depth + 1)
    budget.values -= 1
    budget.size -= len(value) if isinstance(value, str) else getattr(value, "nbytes", 0)
    if depth > MAX_NESTING:
        raise Unreadable(f"a packed cell is nested deeper than the limit of {MAX_NESTING} levels.")
    if budget.values < 0 or budget.size < 0:
        raise Unreadable("a packed cell refers to itself so often that it is over the size limit.")
    if isinstance(value, dict):
        return {key: _finish(item, budget, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_finish(item, budget, depth + 1) for item in value)
    if value is None or isinstance(value, np.ndarray | str | int | float):
        return value
    raise _refusal("holds something else")


def _refusal(what: str) -> Unreadable:
    return Unreadable(
        f"a packed cell {what}. Only NumPy arrays, numbers, text, lists and dicts are unpacked, "
        "since anything else could run code."
    )
