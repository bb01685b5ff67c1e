"""Dates and times in their many spellings, as microseconds in UTC."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.logs.ingest.database import connect
from backtrail.logs.ingest.numbers import quick_cast
from backtrail.spec import OptionError, parse_duration
from backtrail.tables.arrays import by_distinct, whole
from backtrail.tables.options import TableOptions

TIME = pa.timestamp("us")

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]*\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_CLOCK = (
    r"(?:(?:t|,? +(?:at )?)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r" ?(?P<half>am|pm)?)? ?(?P<zone>z|utc|gmt|(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?|[a-z]+/[a-z_/-]+)?"
)
_YEAR_FIRST = r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_NAMED = (
    rf"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[- ](?P<month>{_MONTH})[-, ]+{_YEAR}",
    rf"(?P<month>{_MONTH}) (?P<day>\d\d?)(?:st|nd|rd|th)?,? {_YEAR}",
    r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
)
_EITHER = rf"(?P<day>\d\d?)[-/](?P<month>\d\d?)[-/]{_YEAR}"
_OTHER_WAY = rf"(?P<month>\d\d?)[-/](?P<day>\d\d?)[-/]{_YEAR}"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86_400.0}

_BUILD = """
SELECT timezone('UTC', try(
    CASE WHEN regexp_matches(zone, '\\d') THEN
        timezone('UTC', clock - to_minutes(if(contains(zone, '-'), -1, 1) * (
            60 * regexp_extract(zone, '[+-](\\d\\d??):?(\\d\\d)?$', 1)::INT
            + coalesce(try_cast(regexp_extract(zone, '[+-](\\d\\d??):?(\\d\\d)?$', 2) AS INT), 0))))
    ELSE timezone(CASE zone WHEN '' THEN $zone WHEN 'z' THEN 'UTC' ELSE zone END, clock) END))
FROM (
    SELECT zone, try(make_timestamp(
        year::INT + CASE WHEN len(year) = 4 THEN 0 WHEN year::INT < 70 THEN 2000 ELSE 1900 END,
        coalesce(try_cast(month AS INT), list_position($months, month[:3])),
        day::INT,
        CASE half WHEN '' THEN ('0' || hour)::INT ELSE hour::INT % 12 + if(half = 'pm', 12, 0) END,
        ('0' || minute)::INT,
        ('0' || replace(second, ',', '.'))::DOUBLE)) AS clock
    FROM parts)
"""


def _pattern(date: str) -> str:
    return f"^{_WEEKDAY}{date}{_CLOCK}$"


def _lower(text: pa.Array) -> pa.Array:
    return pc.utf8_lower(pc.replace_substring(pc.utf8_trim_whitespace(text), "\u202f", " "))


def is_date(text: pa.Array) -> pa.Array:
    text, found = _lower(text), pa.repeat(False, len(text))
    for date in (_YEAR_FIRST, *_NAMED, _EITHER):
        found = pc.or_(found, pc.match_substring_regex(text, _pattern(date)))
    return found


def date_orders(text: pa.Array) -> tuple[pa.Array, pa.Array, pa.Array]:
    """Which cells must have the day first, which the month, and which read two ways."""
    parts = pc.extract_regex(_lower(text), _pattern(_EITHER)).flatten()
    first, second = parts[0].cast(pa.int32()), parts[1].cast(pa.int32())
    either = pc.and_(
        pc.less_equal(pc.max_element_wise(first, second), 12), pc.not_equal(first, second)
    )
    return pc.greater(first, 12), pc.greater(second, 12), either


def in_utc(times: pa.Array, zone: str) -> pa.Array:
    """Times without a zone of their own are taken to be in `zone`."""
    times = times.cast(pa.timestamp("us", times.type.tz), safe=False)
    if times.type.tz is None and zone != "UTC":
        times = pc.assume_timezone(times, zone, ambiguous="earliest", nonexistent="latest")
    return times.view(TIME)


def parse_times(text: pa.Array, settings: TableOptions, day_first: bool) -> pa.Array:
    """Null where a cell is no time."""
    if settings.date_format is None:
        for kind in (TIME, pa.timestamp("us", "UTC")):
            if (times := quick_cast(text, kind)) is not None:
                return in_utc(times, settings.timezone)
    return by_distinct(text, lambda distinct: _parse_slowly(distinct, settings, day_first))


def _parse_slowly(text: pa.Array, settings: TableOptions, day_first: bool) -> pa.Array:
    import duckdb

    times, lowered = pa.nulls(len(text), TIME), _lower(text)
    with connect() as database:
        if spelling := settings.date_format:
            zone = "UTC" if "%z" in spelling.lower() else settings.timezone
            database.register("cells", pa.table({"text": text}))
            try:
                found = database.sql(
                    "SELECT try_strptime(text, ?)::TIMESTAMP FROM cells", params=[spelling]
                )
            except duckdb.Error as error:
                raise OptionError(f"--read-option date_format: {error}") from None
            times = in_utc(whole(found.to_arrow_table().column(0)), zone)
        for date in (_YEAR_FIRST, *_NAMED, _EITHER if day_first else _OTHER_WAY):
            parts = pc.extract_regex(lowered, _pattern(date))
            if times.null_count and parts.null_count < len(parts):
                names = [field.name for field in parts.type]
                database.register("parts", pa.table(parts.flatten(), names))
                found = database.sql(_BUILD, params={"zone": settings.timezone, "months": _MONTHS})
                times = pc.coalesce(times, whole(found.to_arrow_table().column(0)).cast(TIME))
    return times


def seconds_per_tick(latest: float | None, is_clock: bool, settings: TableOptions) -> float | None:
    """How long one unit of the time column lasts, if that is known."""
    if is_clock:
        return 1e-6
    if settings.time_unit:
        return _SECONDS[settings.time_unit]
    # Only time since 1970 is this large, and its unit shows in its size.
    units = (_SECONDS[unit] for unit in ("s", "ms", "us", "ns"))
    return next((unit for unit in units if 5e8 < (latest or 0) * unit < 4e9), None)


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
