"""Logs to any of the formats that other programs read, one block at a time."""

import re
from pathlib import PurePosixPath
from typing import Any

from backtrail.interop import to_minari, to_rllib
from backtrail.interop.source import Source, survey
from backtrail.logs.writers import flat
from backtrail.spec import LogError, OptionError, suggest
from backtrail.storage import entries, redact, uploading
from backtrail.storage.locations import Location, StorageOptions, storage_errors
from backtrail.tables.writing import TABLE_FORMATS, escape_note, write_table

TARGETS = (*TABLE_FORMATS, "minari", "rllib")

_SPELLINGS = {"rllib-columns": "rllib", "rllib-parquet": "rllib", "json": "jsonl"}


def write_logs(
    source: Source,
    path: Location,
    to: str,
    escape: bool = True,
    storage_options: StorageOptions = None,
    filesystem: Any = None,
) -> list[str]:
    """Write logs atomically. Returns warnings, which say what the format could not hold."""
    target = _SPELLINGS.get(to, to)
    if target not in TARGETS:
        raise OptionError(
            f"Logs cannot be written as {to!r}. {suggest(to, ['store', *TARGETS], 'formats')}"
        )
    shown = redact(path)
    if not sum(source.block_rows):
        raise LogError(f"There are no rows to write to {shown}.")
    if target in TABLE_FORMATS:
        found = survey(source)
        escaped = write_table(
            flat.tables(source, found),
            path,
            escape,
            format=target,
            storage_options=storage_options,
            filesystem=filesystem,
        )
        return flat.losses(source, found, target) + [escape_note(escaped, path)] * bool(escaped)
    write, layout = (
        (to_minari.write, to_minari.LAYOUT)
        if target == "minari"
        else (to_rllib.write, to_rllib.LAYOUT)
    )
    present = entries(path, storage_options, filesystem)
    if present is None or not all(re.fullmatch(layout, name) for name in present):
        raise OptionError(
            f"{shown} exists and holds something else. Choose another path, or delete it."
        )
    with (
        storage_errors(shown, "write"),
        uploading(path, storage_options, filesystem, last=to_minari.METADATA) as draft,
    ):
        draft.mkdir()
        return write(source, draft, PurePosixPath(shown).name)
