"""What `--read-option KEY=VALUE` can tell the table readers."""

import codecs
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveInt

from backtrail.spec import Frozen, OptionError, ReadOptions, spell
from backtrail.spec.option_types import Names
from backtrail.spec.units import split_commas

_CHARACTERS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " ", "point": "."}


def _character(value: Any) -> Any:
    value = _CHARACTERS.get(str(value).lower(), value)
    if not isinstance(value, str) or len(value.encode()) != 1 or value in "\r\n":
        raise OptionError(f"{value!r} is not a single character, nor tab, comma or semicolon.")
    return value


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise OptionError(
            f"{name!r} is not a text encoding. Try utf-8, utf-16 or cp1252."
        ) from None
    return codecs.lookup(name).name


def _zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise OptionError(f"{name!r} is not a time zone. Write it like Europe/Paris.") from None


def _texts(values: Any) -> list[str]:
    return [spell(value) for value in split_commas(values)]


Character = Annotated[str, BeforeValidator(_character)]


class TableOptions(Frozen):
    """Each is found out from the file where it is not given."""

    delimiter: Character | None = None
    quote: Character = '"'
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    skip_rows: NonNegativeInt | None = None
    sheet: str | int | None = None
    columns: Names = ()
    batch_size: PositiveInt | None = None
    missing: Annotated[Names, BeforeValidator(_texts)] = ()
    decimal: Annotated[Literal[".", ","], BeforeValidator(_character)] | None = None
    decimal_commas_seen: bool = False
    """In the logs that a policy learned from, so that 1.250 by itself is ambiguous."""
    units: Names | None = None
    """Marks such as `kr` that numbers may have. Default: any that a whole column shares."""
    keep_totals: bool = False
    day_first: bool | None = None
    date_format: str | None = None
    timezone: Annotated[str, AfterValidator(_zone)] = "UTC"
    time_unit: Literal["ns", "us", "ms", "s", "m", "h", "d"] | None = None

    # What pandas and DuckDB call them.
    synonyms: ClassVar[Mapping[str, str]] = {
        "sep": "delimiter",
        "delim": "delimiter",
        "quotechar": "quote",
        "skip": "skip_rows",
        "skiprows": "skip_rows",
        "sheet_name": "sheet",
        "usecols": "columns",
        "na_values": "missing",
        "nullstr": "missing",
        "decimal_separator": "decimal",
        "dayfirst": "day_first",
        "dateformat": "date_format",
        "timestampformat": "date_format",
    }

    @classmethod
    def of(cls, options: ReadOptions, strict: bool = True) -> "TableOptions":
        """Unless `strict`, other keys are left for a format that knows them."""
        given = {cls.synonyms.get(key, key): value for key, value in options.read_option.items()}
        if not strict:
            given = {k: v for k, v in given.items() if k.replace("-", "_") in cls.model_fields}
        return cls.parse(given, "--read-option")
