"""Runs, their periods of time, and the window that each trains on."""

from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveInt

from backtrail.spec import Frozen, OptionError, parse_duration, suggest
from backtrail.spec.option_types import Duration

_DAY = timedelta(days=1)


def parse_time(value: Any) -> datetime:
    """A time as TOML, Python or a flag gives it. A date stands for its midnight."""
    if isinstance(value, datetime):
        return value
    if isinstance(value, date):
        return datetime.combine(value, time())
    try:
        return datetime.fromisoformat(value)
    except (TypeError, ValueError):
        raise OptionError(
            f"{value!r} is not a time. Write it like 2026-03-02 or 2026-03-02T06:00:00."
        ) from None


def _known_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        hint = suggest(name, sorted(available_timezones()), "zones").partition("The zones")[0]
        raise OptionError(f"{name!r} is not a time zone, such as Europe/Paris. {hint}") from None
    return name


def _with_unit(every: str) -> str:
    if not every.strip()[-1].isalpha() or not 1 <= parse_duration(every) < 1e9:
        raise OptionError(f"{every!r} is not the length of a period. Write it like 6h, 1d or 1w.")
    return every


class Schedule(Frozen):
    """`[schedule]`. Run k covers period k, and is due at its end."""

    start: Annotated[datetime, BeforeValidator(parse_time)]
    """When the first period begins."""
    every: Annotated[Duration, AfterValidator(_with_unit)] = "1d"
    """The length of a period, such as `6h`, `1d` or `1w`."""
    timezone: Annotated[str, AfterValidator(_known_zone)] = "UTC"
    """The zone of times that name none, such as `Europe/Paris`."""
    lag: NonNegativeInt = 0
    """How many periods to wait for a period's rewards before training on it."""
    window: PositiveInt = 28
    """How many of the latest periods each run trains on."""
    history: NonNegativeInt = 30
    """Periods before the window in which to look for the beginnings of its episodes."""
    min_transitions: PositiveInt = 10
    """A run is skipped if its window has fewer rows to learn from."""
    keep: PositiveInt | None = None
    """How many of the latest runs keep their files. None keeps all."""

    @property
    def length(self) -> timedelta:
        return timedelta(seconds=parse_duration(self.every))

    def moment(self, value: Any) -> datetime:
        """A time in UTC. One without a zone is in the project's."""
        given = parse_time(value)
        return given.replace(tzinfo=given.tzinfo or ZoneInfo(self.timezone)).astimezone(UTC)

    def end(self, period: int) -> datetime:
        """When a period ends, in UTC. Period 0 ends at `start`."""
        origin = self.moment(self.start)
        if not self.length % _DAY:  # Whole days keep their local hour when the clocks change.
            origin = origin.astimezone(ZoneInfo(self.timezone))
        return (origin + period * self.length).astimezone(UTC)

    def periods_of(self, times: NDArray[np.datetime64]) -> NDArray[np.int64]:
        """The period of each time in UTC. Those before `start` are in periods 0, -1 and so on."""
        guess = (times - _numpy(self.end(0))) // np.timedelta64(self.length) + 1
        guesses, place = np.unique(guess, return_inverse=True)
        # A change of the clocks can move an edge, and so put a time one period off.
        begins = np.array([_numpy(self.end(k - 1)) for k in guesses.tolist()], "M8[us]")[place]
        ends = np.array([_numpy(self.end(k)) for k in guesses.tolist()], "M8[us]")[place]
        return np.asarray(guess - (times < begins) + (times >= ends), np.int64)

    def due(self, until: datetime) -> int:
        """The number of the last run that is due at that time."""
        return max(int(self.periods_of(np.array([_numpy(until)]))[0]) - 1, 0)

    def window_of(self, run: int) -> range:
        """The periods that a run trains on."""
        newest = run - self.lag
        return range(max(newest - self.window + 1, 1), newest + 1)


def _numpy(moment: datetime) -> np.datetime64:
    return np.datetime64(moment.astimezone(UTC).replace(tzinfo=None), "us")
