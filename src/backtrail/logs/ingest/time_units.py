"""How long one step of a time column lasts, and numbers that are not the times they seem."""

from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

from backtrail.spec import LogError, OptionError, parse_duration
from backtrail.tables.options import TableOptions

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86_400.0}
_DATES_IN_DIGITS = ("%Y%m", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%d%m%Y", "%m%d%Y")
_SPREADSHEET_DAYS = (36_526, 54_789)
"""The years 2000 to 2050."""


def doubts_on_numbers(
    where: str, earliest: float, latest: float, measures: bool, settings: TableOptions
) -> list[str]:
    """Warnings on a numeric time. They are errors if it `measures` durations, or is out of order."""
    first, last = (_epoch_unit(end, 1.2e9, 2.2e9) for end in (earliest, latest))
    if first and last and first != last and not settings.time_unit:
        raise LogError(
            f"{where} mixes times in {first} ({earliest:.0f}) and in {last} ({latest:.0f}). Write "
            f"them in one unit or, if they are in one, give --read-option time_unit={last}."
        )
    fitting = (
        x for x in _DATES_IN_DIGITS if _spells_a_date(earliest, x) and _spells_a_date(latest, x)
    )
    if spelling := next(fitting, None):
        problem = (
            f"{where} holds numbers such as {earliest:.0f}, whose differences are no durations if "
            f"they are dates. To read them as dates, give --read-option date_format={spelling}."
        )
        if measures and not settings.time_unit:
            raise LogError(
                f"{problem} If they are not, give --read-option time_unit=s, or another."
            )
        return [problem]
    if _SPREADSHEET_DAYS[0] <= earliest and latest <= _SPREADSHEET_DAYS[1]:
        return [
            f"{where} holds numbers such as {earliest:g}, as a spreadsheet's dates are. To read "
            "them as dates, give --read-option date_format=excel."
        ]
    return []


def _spells_a_date(number: float, spelling: str) -> bool:
    digits = f"{number:.0f}".zfill(0 if spelling.startswith("%Y") else 8)
    with suppress(ValueError):
        date = datetime.strptime(digits, spelling)
        return 1990 <= date.year <= 2050 and date.strftime(spelling) == digits
    return False


def doubts_on_dates(where: str, latest: float) -> list[str]:
    """A log is about the past. Years far from it belong to another calendar, or are days."""
    year = int(1970 + latest / 1e6 / (365.2425 * _SECONDS["d"]))
    if 1900 <= year <= datetime.now(UTC).year + 3:
        return []
    return [
        f"{where} ends in the year {year}. Years must be Gregorian, and if they stand first in a "
        "date, give --read-option date_format=%y/%m/%d."
    ]


def _epoch_unit(number: float, least: float, most: float) -> str | None:
    """Only time since 1970 is this many seconds, so its unit shows in its size."""
    return next((x for x in ("s", "ms", "us", "ns") if least < number * _SECONDS[x] < most), None)


def seconds_per_tick(latest: float | None, is_clock: bool, settings: TableOptions) -> float | None:
    """How long one unit of the time column lasts, if that is known."""
    unit = "us" if is_clock else settings.time_unit or _epoch_unit(latest or 0, 5e8, 4e9)
    return _SECONDS[unit] if unit else None


def in_ticks(duration: str, option: str, tick: float | None, is_clock: bool) -> float:
    """A duration in the time column's own units. A bare number is in those already."""
    amount = parse_duration(duration)
    if not duration.strip()[-1].isalpha():
        return amount * 1e6 if is_clock else amount
    if tick is None:
        raise OptionError(
            f"{option} {duration} needs clock times, but the time column holds plain numbers. Give "
            "a bare number in the column's own units, or --read-option time_unit=s (or ms, m, h, d)."
        )
    return float(round(amount / tick, 3))


def as_moment(moment: datetime | np.datetime64) -> int:
    """Microseconds since 1970. A time without a zone is in UTC."""
    if isinstance(moment, datetime) and moment.tzinfo is not None:
        moment = moment.astimezone(UTC).replace(tzinfo=None)
    return int(np.array(moment, "datetime64[us]").astype(np.int64))
