"""Whether a result may go where the user says. Checked before the long read, not after."""

from collections.abc import Sequence
from pathlib import Path

from backtrail.interop.databases import Query, is_database
from backtrail.logs import ingest
from backtrail.logs.ingest.names import fold
from backtrail.logs.store import check_writable
from backtrail.logs.writers import target_named
from backtrail.spec import BacktrailError, OptionError, ReadOptions
from backtrail.storage import AnyPath, Location, find_files
from backtrail.tables.writing import table_format

_TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".json", ".xlsx"}


def checked_target(
    sources: Sequence[str],
    out: AnyPath,
    to: str | None,
    options: ReadOptions,
    overwrite: bool = False,
) -> str:
    """The format to write: `to`, or else what the name of `out` plainly asks for."""
    out = Location(out, options.storage_option)
    if to is None:
        is_table = _TABLE_SUFFIXES.intersection(Path(out.name.lower()).suffixes[-2:])
        to = table_format(out) if is_table else "store"
    if to != "store":
        target_named(to)
    present = out.entries()
    if present == []:
        return to
    check_not_read(sources, out, options)
    if to == "store":
        check_writable(out)
    elif present is None and not overwrite and not _was_converted(out, options):
        raise OptionError(
            f"{out} exists, and is not a table that convert wrote. Choose another --out, or "
            "give --overwrite."
        )
    return to


def check_not_read(sources: Sequence[str], out: AnyPath, options: ReadOptions) -> None:
    out = Location(out, options.storage_option)
    named = [*options.rewards] if options.query else [*sources, *options.rewards]
    files = find_files([path for path in named if not is_database(path)], options.storage_option)
    read = [Path(file.path) for file in files]
    if options.query:
        read += filter(None, (Query(source, options.query).file for source in sources))
    target = Path(out.path).resolve()
    if any(path.resolve().is_relative_to(target) for path in read):
        raise OptionError(f"{out} holds logs that are being read. Choose another --out.")


def column_names(path: AnyPath, options: ReadOptions) -> list[str]:
    """Those of a table's first rows; none if it has no rows or cannot be read."""
    request = ingest.Request(options=ReadOptions.parse({"storage_option": options.storage_option}))
    try:
        batch = next(ingest.Profile().scan(ingest.list_inputs(path, request).inputs, request), None)
    except BacktrailError:
        return []
    return list(batch.table.column_names) if batch else []


def _was_converted(path: Location, options: ReadOptions) -> bool:
    """A table cannot be signed, but ours all have a truncated flag after action and reward."""
    if not any(file.size for file in find_files(path)):
        return True
    names = [fold(name) for name in column_names(path, options)]
    truncated = {"truncated", "truncateds", "timeouts", fold(options.truncated or "truncated")}
    return bool(truncated.intersection(names[3:]))
