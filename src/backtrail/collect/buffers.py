"""Columns preallocated by slot and time, in either order."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from backtrail.collect.ring import Places, widened
from backtrail.episodes import Column, Columns
from backtrail.spec import LogError, OptionError, suggest

Template = tuple[tuple[int, ...], Any]
"""The shape and dtype of one step's value."""


class Buffers:
    """One array per column. A column appears when first written, and keeps that dtype and shape."""

    def __init__(
        self, slots: int, width: int, time_major: bool, templates: Mapping[str, Template]
    ) -> None:
        self.slots, self.width, self.time_major = slots, width, time_major
        self.arrays: dict[str, Column] = {}
        self._templates = templates

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def places(self, slots: Places, times: Any) -> Places:
        """Positions in the arrays with their first two axes joined."""
        return np.asarray(
            times * self.slots + slots if self.time_major else slots * self.width + times
        )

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
            self.flat(name)[places] = values

    def add(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        leading = (self.width, self.slots) if self.time_major else (self.slots, self.width)
        # A fixed-width text dtype would cut longer text short.
        is_text = np.dtype(dtype).kind in "US"
        self.arrays[name] = np.zeros(leading + shape, object if is_text else dtype)

    def flat(self, name: str) -> Column:
        array = self.arrays[name]
        return array.reshape(self.slots * self.width, *array.shape[2:])

    def read(self, name: str, places: Places) -> Column:
        if name in self.arrays:
            return np.asarray(self.flat(name).take(places, axis=0))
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
        for name in self.arrays:
            flat = self.flat(name)
            flat[target] = flat.take(source, axis=0)

    def grow(self, slots: int) -> None:
        axis = int(self.time_major)
        self.arrays = {name: widened(array, slots, axis) for name, array in self.arrays.items()}
        self.slots = slots


def _fits(values: Column, dtype: np.dtype[Any]) -> bool:
    if dtype.kind == "O" or (dtype.kind == "f" and values.dtype.kind in "fiub"):
        return True
    if values.dtype.kind not in "fiub":
        return False
    with np.errstate(invalid="ignore"):
        return bool((values.astype(dtype) == values).all())
