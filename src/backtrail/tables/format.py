"""The one interface behind every log format, and the list of formats."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from backtrail.spec import Feature, OptionError, ReadOptions, suggest

if TYPE_CHECKING:
    from backtrail.episodes import ActionTable
    from backtrail.storage import LogFile

OBSERVATION_ONLY = "__observation_only"
"""An optional boolean column. True marks a row that is no decision: it holds the observation that
followed the row before it, and closes that episode. Its end flags, if set, count for the episode."""

OFFER = "__offer"
"""An optional column of positions in `Content.offers`, for rows with no list of allowed actions."""

KEY_HASH, IDENTITY = "__key_hash", "__identity"
"""Optional columns, set on each episode's first row, that keep the hashes of an earlier reading."""


@dataclass(frozen=True)
class Wanted:
    """What a policy needs of a format that must choose its own columns or rows."""

    features: Sequence[Feature] | None = None
    action_features: Sequence[Feature] | None = None
    every_row: bool = False
    """To act on, whether or not it holds a decision."""


@dataclass(kw_only=True)
class Content:
    """What a format finds in one file.

    The other fields are read once `batches` is used up, so a generator may fill them as it goes.
    """

    batches: Iterable[pa.RecordBatch | pa.Table]
    """One row per decision. Cells may be lists and structs. Schemas may differ between batches."""
    roles: Mapping[str, Any] = field(default_factory=dict)
    """Defaults for `ReadOptions`, such as `{"action": "actions"}`. What the user gives wins."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shape of each flattened array column, by dotted name, such as `obs.camera`."""
    action_space: Any = None
    """Declared actions: a Gymnasium space, or a `spec.Actions`."""
    observation_space: Any = None
    """A Gymnasium space that the observations must fit."""
    action_table: "ActionTable | None" = None
    """What describes the actions, by the labels that these rows use."""
    offers: list[pa.Array] = field(default_factory=list)
    """Sets of allowed labels, as text, that many rows share. The column `OFFER` refers to them."""
    is_sparse: bool = False
    """Whether a file mentions only what is there: a number that it lacks is 0, and an action that
    it lacks may still exist."""
    once_per: tuple[str, ...] = ()
    """Columns that identify a step, for recorders that write steps again: the first one counts."""
    repeats_episodes: bool = False
    """Whether the recorder writes whole episodes again, which then count once."""
    warnings: list[str] = field(default_factory=list)
    """What the user should know, such as rows that were left out."""
    wanted: Wanted = field(default_factory=Wanted, init=False)
    """Set for the format before its first batch is drawn."""


@dataclass(frozen=True, kw_only=True)
class Format:
    """A kind of log file. Hand one to `register_format` to read files of your own."""

    name: str
    """What `--format` and `Logs.format` call it."""
    detect: "Callable[[LogFile], bool]"
    """Whether a file is of this format, by its content. It should be quick."""
    read: "Callable[[LogFile, ReadOptions], Content]"
    """From a file and the user's options to its rows."""
    choose: "Callable[[list[LogFile]], list[LogFile]] | None" = None
    """For data sets of several files: given all files listed, drop those that `read` opens itself."""


# Most specific first. Each module has a `FORMAT`, or several as `FORMATS`, and imports heavy
# libraries only once a file's first bytes say that they are needed.
_BUILT_IN = {
    "delta": "interop.delta",
    "store": "logs.formats.store",
    "decisions": "logs.formats.decision_log",
    "minari": "interop.minari",
    "d3rlpy": "interop.d3rlpy",
    "d4rl": "interop.d4rl",
    "lerobot": "interop.lerobot",
    "rllib-episodes": "interop.rllib_episodes",
    "rllib-json": "interop.rllib_json",
    "rllib-columns": "interop.rllib_columns",
    "reagent": "interop.reagent",
    "npz": "interop.npz",
    "parquet": "tables.parquet",
    "arrow": "tables.arrow",
    "xlsx": "tables.xlsx",
    "dsjson": "interop.vw.dsjson",
    "jsonl": "tables.jsonl",
    "vw-adf": "interop.vw.text",
    "vw": "interop.vw.text",
    "csv": "tables.csv",
}
_registered: dict[str, Format] = {}


def register_format(format: Format) -> None:
    """Add a format. It is tried before the built-in ones, and replaces one of the same name.

    Args:
        format: How to recognise and read its files.
    """
    _registered[format.name] = format


def known_formats() -> Iterator[Format]:
    """Every format, in the order in which they are tried."""
    yield from reversed(_registered.values())
    yield from (format_named(name) for name in _BUILT_IN if name not in _registered)


def format_named(name: str) -> Format:
    if name in _registered:
        return _registered[name]
    if name not in _BUILT_IN:
        hint = suggest(name, [*_registered, *_BUILT_IN], "formats")
        raise OptionError(f"There is no format {name!r}. {hint}")
    module = import_module(f"backtrail.{_BUILT_IN[name]}")
    formats: Sequence[Format] = getattr(module, "FORMATS", None) or [module.FORMAT]
    return next(format for format in formats if format.name == name)
