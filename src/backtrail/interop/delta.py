"""Delta Lake tables, read through `deltalake`. The listing gives a table as its latest commit."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from backtrail.spec import LogError, OptionError, ReadOptions, import_extra
from backtrail.storage import LogFile
from backtrail.storage.transfer import fetch_all, files_below, storage_errors
from backtrail.tables.format import Content, Format
from backtrail.tables.options import TableOptions

_TIME_NAMES = {"time", "t", "timestamp"}


def _read(file: LogFile, options: ReadOptions) -> Content:
    if not file.is_delta_table:
        raise LogError(f"{file.name} is not a Delta table, which is a folder with a _delta_log.")
    try:
        deltalake = import_extra("deltalake", "delta")
    except OptionError as error:
        raise OptionError(
            f"{file.name} is a Delta table, whose log says which of its rows are live. {error}"
        ) from None

    def batches() -> Iterator[pa.RecordBatch]:
        try:
            with _local_table(file, deltalake) as table:
                names = [field.name for field in table.schema().fields]
                if options.episode and not options.time and _TIME_NAMES.isdisjoint(names):
                    content.warnings.append(
                        f"{file.name}: updates and compaction reorder a Delta table's rows. Name "
                        "the column that orders each episode with --time."
                    )
                yield from _live_rows(table, list(TableOptions.of(options).columns) or names)
        except deltalake.exceptions.DeltaError as error:
            reason = " ".join(str(error).split())[:300]
            raise LogError(f"{file.name} cannot be read as a Delta table: {reason}") from None

    content = Content(batches=batches())
    return content


@contextmanager
def _local_table(file: LogFile, deltalake: Any) -> Iterator[Any]:
    """A remote table is fetched by our own client, so that storage options mean the same for it."""
    system, folder = file.filesystem, file.path.rpartition("/_delta_log/")[0]
    if isinstance(system, fs.LocalFileSystem):
        yield deltalake.DeltaTable(Path(folder).as_uri())
        return
    with tempfile.TemporaryDirectory(prefix="backtrail-") as scratch:
        with storage_errors(file.name, "list"):
            names = files_below(system, folder)
        # Deletion vectors lie among the data files, and end in .bin.
        log = [name for name in names if name.startswith("_delta_log/") or name.endswith(".bin")]
        fetch_all(system, folder, log, Path(scratch), file.name)
        table = deltalake.DeltaTable(scratch)
        fetch_all(system, folder, _live_files(table), Path(scratch), file.name)
        yield table


def _live_files(table: Any) -> list[str]:
    """In the order in which they were written."""
    added = pa.table(table.get_add_actions()).select(["modification_time", "path"])
    in_order = added.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    return [unquote(path) for path in in_order["path"].to_pylist()]


def _live_rows(table: Any, columns: list[str]) -> Iterator[pa.RecordBatch]:
    from deltalake.exceptions import DeltaProtocolError

    try:
        dataset = table.to_pyarrow_dataset(
            filesystem=fs.SubTreeFileSystem(
                unquote(table.table_uri.removeprefix("file://")), fs.LocalFileSystem()
            )
        )
    except DeltaProtocolError:
        # Only the other engine applies deletion vectors and renamed columns. It keeps no order.
        yield from pa.RecordBatchReader.from_stream(table.scan(columns))
        return
    yield pa.RecordBatch.from_pylist([], dataset.scanner(columns).projected_schema)
    fragments = {fragment.path: fragment for fragment in dataset.get_fragments()}
    for name in _live_files(table):
        yield from fragments[name].to_batches(dataset.schema, columns, batch_readahead=1)


FORMAT = Format(name="delta", detect=lambda file: file.is_delta_table, read=_read)
