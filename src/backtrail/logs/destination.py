"""Whether a result may go where the user says. Checked before the long read, not after."""

from collections.abc import Sequence
from pathlib import Path

from backtrail import storage as files
from backtrail.logs import ingest
from backtrail.logs.ingest.names import fold
from backtrail.logs.store import check_writable
from backtrail.logs.writers import TARGETS, table_format
from backtrail.spec import BacktrailError, OptionError, ReadOptions, suggest

_TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".json", ".xlsx"}


def checked_target(
    sources: Sequence[str], out: str, to: str | None, options: ReadOptions, overwrite: bool = False
) -> str:
    """The format to write: `to`, or else what the name of `out` plainly asks for."""
    storage, shown = options.storage_option, files.redact(out)
    if to is None:
        is_table = _TABLE_SUFFIXES.intersection(Path(out.lower()).suffixes[-2:])
        to = table_format(out) if is_table else "store"
    if to not in ("store", *TARGETS, "rllib-columns"):
        hint = suggest(to, ["store", *TARGETS], "formats")
        raise OptionError(f"Logs cannot be written as {to!r}. {hint}")
    present = files.entries(out, storage)
    if present == []:
        return to
    check_not_read([*sources, *options.rewards], out, options)
    if to == "store":
        check_writable(out, storage)
    elif present is None and not overwrite and not _was_converted(out, options):
        raise OptionError(
            f"{shown} exists, and is not a table that convert wrote. Choose another --out, or "
            "give --overwrite."
        )
    return to


def check_not_read(sources: Sequence[str], out: str, options: ReadOptions) -> None:
    storage = options.storage_option
    target = Path(files.resolve(out, storage)[1]).resolve()
    read = files.find_files(sources, storage)
    if any(Path(file.path).resolve().is_relative_to(target) for file in read):
        raise OptionError(
            f"{files.redact(out)} holds logs that are being read. Choose another --out."
        )


def column_names(path: str, options: ReadOptions) -> list[str]:
    """Those of a table's first rows; none if it has no rows or cannot be read."""
    request = ingest.Request(options=ReadOptions.parse({"storage_option": options.storage_option}))
    try:
        batch = next(ingest.Profile().scan(ingest.list_inputs(path, request).inputs, request), None)
    except BacktrailError:
        return []
    return list(batch.table.column_names) if batch else []


def _was_converted(path: str, options: ReadOptions) -> bool:
    """A table cannot be signed, but ours all have a truncated flag after action and reward."""
    if not any(file.size for file in files.find_files(path, options.storage_option)):
        return True
    names = [fold(name) for name in column_names(path, options)]
    truncated = {"truncated", "truncateds", "timeouts", fold(options.truncated or "truncated")}
    return bool(truncated.intersection(names[3:]))
