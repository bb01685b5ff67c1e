"""Logs to any of the formats that other programs read, one block at a time."""

import re

from backtrail.interop import to_minari, to_rllib
from backtrail.interop.writing import WritableLogs, tally_logs
from backtrail.logs.writers.flat import flat_losses, flat_tables
from backtrail.spec import LogError, OptionError, suggest
from backtrail.storage import AnyPath, Location
from backtrail.tables.writing import TABLE_FORMATS, escape_note, write_table

TARGETS = (*TABLE_FORMATS, "minari", "rllib")

_SPELLINGS = {"rllib-columns": "rllib", "rllib-parquet": "rllib", "json": "jsonl"}


def target_named(name: str) -> str:
    if (target := _SPELLINGS.get(name, name)) not in TARGETS:
        hint = suggest(name, ["store", *TARGETS], "formats")
        raise OptionError(f"Logs cannot be written as {name!r}. {hint}")
    return target


def write_logs(
    source: WritableLogs,
    out: AnyPath,
    to: str,
    escape: bool = True,
) -> list[str]:
    """Write logs atomically. Returns warnings, which say what the format could not hold."""
    out, target = Location(out), target_named(to)
    if not sum(source.block_rows):
        raise LogError(f"There are no rows to write to {out}.")
    if target in TABLE_FORMATS:
        tally = tally_logs(source)
        escaped = write_table(flat_tables(source, tally), out, escape, format=target)
        notes = flat_losses(source, tally, target)
        return [*notes, escape_note(escaped, out)] if escaped else notes
    writer = to_minari if target == "minari" else to_rllib
    present = out.entries()
    if present is None or not all(re.fullmatch(writer.LAYOUT, name) for name in present):
        raise OptionError(
            f"{out} exists and holds something else. Choose another path, or delete it."
        )
    with out.errors("write"), out.uploading(last=to_minari.METADATA) as draft:
        draft.mkdir()
        return list(writer.write(source, draft, out.name))
