"""Views: a column and a shift, as index arithmetic that never crosses an episode's edge.

These functions take NumPy and JAX arrays alike, so training, collecting and serving share them.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class View:
    """`View("obs", 1)` is the next observation, and `View("obs", (-2, -1, 0))` a frame stack."""

    column: str
    """A feature's name, `action` or `reward`."""
    shift: int | tuple[int, ...] = 0
    """How many steps later, such as -1 for the step before, or several of these."""

    def __post_init__(self) -> None:
        if not isinstance(self.shift, int):
            object.__setattr__(self, "shift", tuple(int(shift) for shift in self.shift))

    @property
    def shifts(self) -> tuple[int, ...]:
        return (self.shift,) if isinstance(self.shift, int) else self.shift

    @property
    def before(self) -> int:
        """How many earlier rows the view needs."""
        return max(0, -min(self.shifts))

    @property
    def after(self) -> int:
        """How many later rows the view needs."""
        return max(0, *self.shifts)


def gather(
    column: Any,
    shift: int | tuple[int, ...],
    rows: Any,
    first: Any,
    last: Any,
    following: Any = None,
) -> Any:
    """Values of `column` at `rows + shift`, and zeros outside each row's `first..last`.

    Several shifts add an axis after those of `rows`. For a column of observations, `following`
    gives the place of the one after each row (-1 if unknown), which may lie past the episode.
    """
    xp = column.__array_namespace__()
    if not isinstance(shift, int):
        parts = [gather(column, one, rows, first, last, following) for one in shift]
        return xp.stack(parts, axis=rows.ndim)
    if shift == 0:
        return column[rows]
    if shift > 0 and following is not None:
        index = following[xp.minimum(rows + shift - 1, last)]
        inside = (rows + shift - 1 <= last) & (index >= 0)
    else:
        index = rows + shift
        inside = (index >= first) & (index <= last)
    values = column[xp.where(inside, index, rows)]
    inside = xp.reshape(inside, inside.shape + (1,) * (values.ndim - inside.ndim))
    return xp.where(inside, values, xp.zeros((), dtype=values.dtype))
