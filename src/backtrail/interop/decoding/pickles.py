"""Reads pickles that hold only NumPy arrays and plain containers, without the pickle module.

The opcodes are interpreted here. A name in the pickle is looked up in one small table of our own
functions, and is never imported, so no file can make this call anything else.
"""

import math
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from backtrail.interop.decoding.damage import Unreadable
from backtrail.spec.limits import MAX_CELL_BYTES, MAX_NESTING

_NUMBERS = {
    ord(code): struct.Struct(layout)
    for code, layout in {"K": "<B", "M": "<H", "J": "<i", "G": ">d"}.items()
}
_LENGTH_BYTES = {0x8C: 1, 0x58: 4, 0x8D: 8, 0x43: 1, 0x42: 4, 0x8E: 8, 0x96: 8, 0x8A: 1}
_TEXT = (0x8C, 0x58, 0x8D)
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False, 0x29: ()}
_SKIPPED_BYTES = {0x80: 1, 0x95: 8}
_PLAIN_DTYPE = re.compile(r"b1|[iu][1248]|f[248]|U[1-9]\d{0,5}|O[48]")


def unpickle(data: bytes) -> Any:
    """The value in a pickle of protocol 3 to 5.

    Arrays are read-only views of `data`, NumPy scalars are arrays without axes, and arrays of
    objects are lists.
    """
    # References let a small pickle describe a huge or endless value, so its growth is counted.
    budget = _Budget(values=16 * len(data), size=MAX_CELL_BYTES)
    return _finish(_interpret(memoryview(data)), budget, 0)


def _interpret(data: memoryview) -> Any:
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[int, Any] = {}
    at = 0
    while True:
        code = data[at]
        at += 1
        if code == 0x94:  # MEMOIZE
            memo[len(memo)] = stack[-1]
        elif code in _NUMBERS:
            stack.append(_NUMBERS[code].unpack_from(data, at)[0])
            at += _NUMBERS[code].size
        elif code in _LENGTH_BYTES:
            start = at + _LENGTH_BYTES[code]
            at = start + int.from_bytes(data[at:start], "little")
            if code == 0x8A:  # LONG1
                stack.append(int.from_bytes(data[start:at], "little", signed=True))
            else:
                stack.append(str(data[start:at], "utf-8") if code in _TEXT else data[start:at])
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code in _SKIPPED_BYTES:  # PROTO, FRAME
            at += _SKIPPED_BYTES[code]
        elif code in b"hjqr":  # BINGET, LONG_BINGET, BINPUT, LONG_BINPUT
            start, at = at, at + (1 if code in b"hq" else 4)
            slot = int.from_bytes(data[start:at], "little")
            if code in b"hj":
                stack.append(memo[slot])
            else:
                memo[slot] = stack[-1]
        elif code == 0x28:  # MARK
            outer.append(stack)
            stack = []
        elif code in b"teu":  # TUPLE, APPENDS, SETITEMS
            items, stack = stack, outer.pop()
            if code == 0x74:
                stack.append(tuple(items))
            else:
                _fill(stack[-1], items, list if code == 0x65 else dict)
        elif code in b"as":  # APPEND, SETITEM
            items = _pop(stack, 1 if code == 0x61 else 2)
            _fill(stack[-1], items, list if code == 0x61 else dict)
        elif 0x85 <= code <= 0x87:  # TUPLE1 to TUPLE3
            stack.append(tuple(_pop(stack, code - 0x84)))
        elif code in b"]}":  # EMPTY_LIST, EMPTY_DICT
            stack.append([] if code == 0x5D else {})
        elif code == 0x93:  # STACK_GLOBAL
            stack.append(_builder(*_pop(stack, 2)))
        elif code == 0x63:  # GLOBAL
            module, name, _ = bytes(data[at : at + 200]).split(b"\n", 2)
            at += len(module) + len(name) + 2
            stack.append(_builder(module.decode(), name.decode()))
        elif code == 0x52:  # REDUCE; nothing callable reaches the stack but from `_builder`.
            build, arguments = _pop(stack, 2)
            stack.append(build(*arguments))
        elif code == 0x62:  # BUILD
            state = stack.pop()
            stack[-1].restore(state)
        elif code == 0x2E:  # STOP
            (value,) = stack
            return value
        else:
            raise _refusal(f"uses the pickle opcode {code:#04x}")


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _fill(container: Any, items: list[Any], kind: type) -> None:
    if not isinstance(container, kind):
        raise TypeError(f"items are added to something that is no {kind.__name__}")
    if isinstance(container, list):
        container.extend(items)
    elif all(isinstance(key, str | int) for key in items[::2]):
        container.update(zip(items[::2], items[1::2], strict=True))  # type: ignore[attr-defined]
    else:
        raise _refusal("has a key that is neither text nor a whole number")


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not _PLAIN_DTYPE.fullmatch(code):
            raise _refusal(f"holds an array of type {code[:20]!r}")
        self.dtype = np.dtype("O" if code[0] == "O" else code)

    def restore(self, state: tuple[Any, ...]) -> None:
        if state[1] in ("<", ">"):
            self.dtype = self.dtype.newbyteorder(state[1])


class _LateArray:
    """An array whose content follows in a BUILD."""

    value: Any

    def __init__(self, *_: object) -> None:
        pass

    def restore(self, state: tuple[Any, ...]) -> None:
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


def _builder(module: str, name: str) -> Callable[..., Any]:
    full_name = ".".join((module, name))
    builder = _BUILDERS.get(full_name.replace("numpy._core.", "numpy.core."))
    if builder is None:
        raise _refusal(f"names {full_name[:100]!r}")
    return builder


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
