"""The one interface behind every log format, and the list of formats."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from backtrail.spec import OptionError, ReadOptions, suggest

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


@dataclass(frozen=True, kw_only=True)
class Format:
    """A kind of log file. Hand one to `register_format` to read files of your own."""

    name: str
    detect: "Callable[[LogFile], bool]"
    """Whether a file is of this format, by its content. It should be quick."""
    read: "Callable[[LogFile, ReadOptions], Content]"
    choose: "Callable[[list[LogFile]], list[LogFile]] | None" = None
    """For data sets of several files: given all files listed, drop those that `read` opens itself."""


# Module name to format name, most specific first. Each module has a `FORMAT`, and imports heavy
# libraries only once a file's first bytes say that they are needed.
_BUILT_IN = {
    "interop.delta": "delta",
    "logs.formats.store": "store",
    "logs.formats.decision_log": "decisions",
    "interop.minari": "minari",
    "interop.d3rlpy": "d3rlpy",
    "interop.d4rl": "d4rl",
    "interop.lerobot": "lerobot",
    "interop.rllib_episodes": "rllib-episodes",
    "interop.rllib_json": "rllib-json",
    "interop.rllib_columns": "rllib-columns",
    "interop.reagent": "reagent",
    "interop.npz": "npz",
    "tables.parquet": "parquet",
    "tables.arrow": "arrow",
    "tables.xlsx": "xlsx",
    "tables.jsonl": "jsonl",
    "tables.csv": "csv",
}
_registered: dict[str, Format] = {}


def register_format(format: Format) -> None:
    """Add a format. It is tried before the built-in ones, and replaces one of the same name."""
    _registered[format.name] = format


def known_formats() -> Iterator[Format]:
    """Every format, in the order in which they are tried."""
    yield from reversed(_registered.values())
    for module, name in _BUILT_IN.items():
        if name not in _registered:
            yield _built_in(module)


def format_named(name: str) -> Format:
    modules = {known: module for module, known in _BUILT_IN.items()}
    if name in _registered:
        return _registered[name]
    if name not in modules:
        hint = suggest(name, [*_registered, *modules], "formats")
        raise OptionError(f"There is no format {name!r}. {hint}")
    return _built_in(modules[name])


def _built_in(module: str) -> Format:
    found: Format = import_module(f"backtrail.{module}").FORMAT
    return found
