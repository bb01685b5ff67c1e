"""The geometry of charts, in percent of their size, so that text stays legible at any width.

`templates/charts.html` draws them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from backtrail.reports.numbers import known

_MOST_POINTS = 300


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    whole: bool = False

    @classmethod
    def over(cls, values: Iterable[Any], padding: float = 0.06, whole: bool = False) -> "Axis":
        finite = [value for value in values if known(value)] or [0.0]
        low, high = min(finite), max(finite)
        room = (high - low) * padding
        if math.isclose(low, high):
            room = 1 if whole else abs(low) / 10 or 1
        return cls(low - room, high + room, whole)

    def place(self, value: float) -> float:
        """From 0 to 100. A value beyond the axis stops at its edge."""
        return round(min(max((value - self.low) / (self.high - self.low), 0), 1) * 100, 2)

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high

    @property
    def ticks(self) -> list[float]:
        """Two to six round values."""
        rough = (self.high - self.low) / 5.5
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        step = max(step, 1) if self.whole else step
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [float(f"{count * step:.12g}") for count in counts]


def interval_axis(intervals: Sequence[Mapping[str, Any]], zero: bool = False) -> Axis:
    """An axis on which the first interval can be read, however wild the others are."""
    ends = [
        [one[key] for key in ("estimate", "low", "high") if known(one[key])] for one in intervals
    ]
    anchor = [0.0] * zero + (ends[0] if ends else [])
    values = anchor + [value for one in ends for value in one]
    if anchor and (reach := 2 * (max(anchor) - min(anchor))):
        values = [min(max(value, min(anchor) - reach), max(anchor) + reach) for value in values]
    return Axis.over(values)


@dataclass(frozen=True)
class Lines:
    """Named series over one axis, without their missing points."""

    x: Axis
    y: Axis
    series: dict[str, list[tuple[float, float]]]

    @classmethod
    def of(
        cls, xs: Sequence[Any], series: Mapping[str, Sequence[Any]], include: Sequence[float] = ()
    ) -> "Lines":
        kept = {}
        for name, ys in series.items():
            points = [(x, y) for x, y in zip(xs, ys, strict=True) if known(x) and known(y)]
            if points:
                kept[name] = points[:: -math.ceil(len(points) / _MOST_POINTS)][::-1]
        heights = [y for points in kept.values() for _, y in points]
        return cls(Axis.over(xs, 0.03, whole=True), Axis.over([*heights, *include]), kept)
