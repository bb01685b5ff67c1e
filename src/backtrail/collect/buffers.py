"""Columns preallocated by slot and time, in either order."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from backtrail.collect.ring import Places, widened
from backtrail.episodes import Column, Columns
from backtrail.spec import LogError, OptionError, suggest

Template = tuple[tuple[int, ...], Any]
"""The shape and dtype of one step's value."""

_FEW = 1_000


class Buffers:
    """One array per column. A column appears when first written, and keeps that dtype and shape."""

    def __init__(
        self, slots: int, width: int, time_major: bool, templates: Mapping[str, Template]
    ) -> None:
        self.slots, self.width, self.time_major = slots, width, time_major
        self.arrays: dict[str, Column] = {}
        self.flat: dict[str, Column] = {}
        """The same memory, with the first two axes joined."""
        self._templates = templates

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def places(self, slots: Any, times: Any) -> Any:
        """Positions in the `flat` arrays."""
        return times * self.slots + slots if self.time_major else slots * self.width + times

    def check(self, columns: Columns) -> None:
        """Refuse values that their columns could not hold unchanged."""
        for name, values in columns.items():
            array = self.arrays.get(name)
            if array is None:
                continue
            if values.shape[1:] != array.shape[2:]:
                raise LogError(
                    f"The column {name!r} has shape {array.shape[2:]} per step, "
                    f"but was given {values.shape[1:]}."
                )
            if values.dtype != array.dtype and not _fits(values, array.dtype):
                raise LogError(
                    f"The column {name!r} holds {array.dtype}, which cannot take these "
                    f"{values.dtype} values. Give its first values in the dtype that it needs."
                )

    def write(self, columns: Columns, places: Places) -> None:
        for name, values in columns.items():
            if name not in self.arrays:
                self.add(name, values.shape[1:], values.dtype)
            flat = self.flat[name]
            if flat.ndim > 1 and values.dtype == flat.dtype and _is_packed(values):
                # NumPy scatters whole rows several times faster as single items.
                flat, values = _as_items(flat), _as_items(values)
            flat[places] = values

    def add(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        leading = (self.width, self.slots) if self.time_major else (self.slots, self.width)
        # A fixed-width text dtype would cut longer text short.
        is_text = np.dtype(dtype).kind in "US"
        self._hold(name, np.zeros(leading + shape, object if is_text else dtype))

    def _hold(self, name: str, array: Column) -> None:
        self.arrays[name] = array
        self.flat[name] = array.reshape(self.slots * self.width, *array.shape[2:])

    def read(self, name: str, places: Places) -> Column:
        if name in self.arrays:
            return self.flat[name].take(places, axis=0)
        if name not in self._templates:
            hint = suggest(name, [*self.arrays, *self._templates], "known columns")
            raise OptionError(
                f"A view needs the column {name!r}, which has not been written yet. "
                f"Give its shape and dtype in the collector's spec. {hint}"
            )
        shape, dtype = self._templates[name]
        return np.zeros(places.shape + tuple(shape), dtype)

    def timeline(self, name: str, slot: int) -> Column:
        """One slot of a column, without a copy."""
        array = self.arrays[name]
        return np.asarray(array[:, slot] if self.time_major else array[slot])

    def clear(self, slots: Places) -> None:
        for array in self.arrays.values():
            array[(slice(None), slots) if self.time_major else slots] = 0

    def copy(self, source: Places, target: Places) -> None:
        for flat in self.flat.values():
            flat[target] = flat.take(source, axis=0)

    def grow(self, slots: int) -> None:
        self.slots = slots
        for name, array in self.arrays.items():
            self._hold(name, widened(array, slots, axis=int(self.time_major)))


def _is_packed(values: Column) -> bool:
    return values.size > _FEW and values.flags.c_contiguous and not values.dtype.hasobject


def _as_items(rows: Column) -> Column:
    return rows.reshape(len(rows), -1).view(f"V{rows[0].nbytes}")[:, 0]


def _fits(values: Column, dtype: np.dtype[Any]) -> bool:
    if dtype.kind == "O" or (dtype.kind == "f" and values.dtype.kind in "fiub"):
        return True
    if values.dtype.kind not in "fiub":
        return False
    with np.errstate(invalid="ignore"):
        return bool((values.astype(dtype) == values).all())
