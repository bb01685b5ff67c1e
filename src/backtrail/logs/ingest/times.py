"""Dates and times in their many spellings, as microseconds in UTC."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from backtrail.logs.ingest.database import connect
from backtrail.spec import OptionError
from backtrail.tables.arrays import by_distinct, whole
from backtrail.tables.numbers import parse_numbers, quick_cast
from backtrail.tables.options import TableOptions

TIME = pa.timestamp("us")

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]{{0,7}}\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_CLOCK = (
    r"(?:(?:[t:]|,? +(?:at )?)(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?"
    r" ?(?:(?P<half>[ap])\.? ?m\.?)?)? ?(?P<zone>z|utc|gmt|[a-z]+/[a-z_/-]+)?"
    r"(?:(?P<sign>[+-])(?P<hours>\d\d??):?(?P<minutes>\d\d)?)?"
)
_YEAR_FIRST = r"(?P<year>\d{4})[-/.\p{Lo}] ?(?P<month>\d\d?)[-/.\p{Lo}] ?(?P<day>\d\d?)[.\p{Lo}]?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_NAMED = (
    rf"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[- ](?P<month>{_MONTH})[-, ]+{_YEAR}",
    rf"(?P<day>\d\d)(?P<month>{_MONTH})(?P<year>\d{{4}})",
    rf"(?P<month>{_MONTH}) (?P<day>\d\d?)(?:st|nd|rd|th)?,? {_YEAR}",
    r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
)
_SHORT = r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d\d)"
"""Codes and versions look the same, so this is a date only where one is needed."""
_EITHER = rf"(?P<day>\d\d?)[-/](?P<month>\d\d?)[-/]{_YEAR}"
_OTHER_WAY = rf"(?P<month>\d\d?)[-/](?P<day>\d\d?)[-/]{_YEAR}"

_EXCEL_DAYS_BEFORE_1970 = 25_569

# When clocks go back, a time comes twice: the first counts. DuckDB brings its own time zones.
_FROM_ZONE = """timezone('UTC', coalesce(
    CASE WHEN timezone({zone}, timezone({zone}, clock) - INTERVAL 1 HOUR) = clock
    THEN timezone({zone}, clock) - INTERVAL 1 HOUR END, timezone({zone}, clock)))"""
_BUILD = f"""
SELECT try(CASE WHEN hours = '' THEN {_FROM_ZONE.format(zone="zone")} ELSE
    clock - to_minutes((sign || '1')::INT * (60 * hours::INT + ('0' || minutes)::INT)) END)
FROM (
    SELECT sign, hours, minutes, CASE zone WHEN '' THEN $zone WHEN 'z' THEN 'UTC' ELSE zone END AS zone,
    try(make_timestamp(
        year::INT + CASE WHEN len(year) = 4 THEN 0 WHEN year::INT < 70 THEN 2000 ELSE 1900 END,
        coalesce(try_cast(month AS INT), list_position($months, month[:3])),
        day::INT,
        CASE half WHEN '' THEN ('0' || hour)::INT ELSE hour::INT % 12 + if(half = 'p', 12, 0) END,
        ('0' || minute)::INT,
        ('0' || replace(second, ',', '.'))::DOUBLE)) AS clock
    FROM cells)
"""


def _select(query: str, cells: pa.Table, **parameters: Any) -> pa.Array:
    with connect() as database:
        database.register("cells", cells)
        return whole(database.sql(query, params=parameters).to_arrow_table().column(0)).cast(TIME)


def _pattern(date: str) -> str:
    return f"^{_WEEKDAY}{date}{_CLOCK}$"


def _lower(text: pa.Array) -> pa.Array:
    return pc.utf8_lower(
        pc.replace_substring_regex(pc.utf8_trim_whitespace(text), "[\u202f\u00a0]", " ")
    )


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
        query = f"SELECT {_FROM_ZONE.format(zone='$zone')} FROM cells"
        return _select(query, pa.table({"clock": times}), zone=zone)
    return times.view(TIME)


def parse_times(text: pa.Array, settings: TableOptions, day_first: bool) -> pa.Array:
    """Null where a cell is no time."""
    if settings.date_format == "excel":
        days = pc.subtract(parse_numbers(text, settings.decimal or "."), _EXCEL_DAYS_BEFORE_1970)
        milliseconds = pc.round(pc.multiply(days, 86_400_000)).cast(pa.int64(), safe=False)
        return in_utc(milliseconds.cast(pa.timestamp("ms")), settings.timezone)
    if settings.date_format is None:
        for kind in (TIME, pa.timestamp("us", "UTC")):
            if (times := quick_cast(text, kind)) is not None:
                return in_utc(times, settings.timezone)
    return by_distinct(text, lambda distinct: _parse_slowly(distinct, settings, day_first))


def _parse_slowly(text: pa.Array, settings: TableOptions, day_first: bool) -> pa.Array:
    import duckdb

    times, lowered = pa.nulls(len(text), TIME), _lower(text)
    if spelling := settings.date_format:
        query = "SELECT try_strptime(text, $spelling)::TIMESTAMP FROM cells"
        try:
            times = _select(query, pa.table({"text": text}), spelling=spelling)
        except duckdb.Error as error:
            raise OptionError(f"--read-option date_format: {error}") from None
        times = in_utc(times, "UTC" if "%z" in spelling.lower() else settings.timezone)
    for date in (_YEAR_FIRST, *_NAMED, _SHORT, _EITHER if day_first else _OTHER_WAY):
        parts = pc.extract_regex(lowered, _pattern(date))
        if times.null_count and parts.null_count < len(parts):
            cells = pa.table(parts.flatten(), [field.name for field in parts.type])
            found = _select(_BUILD, cells, zone=settings.timezone, months=_MONTHS)
            times = pc.coalesce(times, found)
    return times
