"""Arrow IPC files (Feather) and streams."""

from collections.abc import Iterator

import pyarrow as pa

from backtrail.storage import LogFile
from backtrail.tables.format import Content, Format

_FILE, _STREAM = b"ARROW1", b"\xff\xff\xff\xff"


def _batches(file: LogFile) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(file.local())) as stream:
        if file.head(6) == _FILE:
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(stream)
        for batch in batches:
            batch.validate(full=True)  # The reader trusts the offsets that it finds.
            yield batch


FORMAT = Format(
    name="arrow",
    detect=lambda file: file.head(6).startswith((_FILE, _STREAM)),
    read=lambda file, options: Content(batches=_batches(file)),
)
