"""What a format knew of its rows, kept in a table's metadata so that Parquet carries it along."""

import base64
import io
import json
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import ActionTable
from backtrail.tables.arrays import spelled, whole
from backtrail.tables.format import Content

DETAILS = b"backtrail.details"


def with_details(rows: pa.Table, **details: Any) -> pa.Table:
    """The rows with these fields of `Content`, beside those that they have."""
    if table := details.get("action_table"):
        details["action_table"] = pack_action_table(table)
    if offers := details.get("offers"):
        details["offers"] = [offer.to_pylist() for offer in offers]
    kept = _stored(rows.schema) | {name: value for name, value in details.items() if value}
    return rows.replace_schema_metadata({DETAILS: json.dumps(kept)})


def with_action_table(rows: pa.Table, table: ActionTable) -> pa.Table:
    """Rows that were logged while this table held. Actions that it lacks join it, unlisted."""
    taken = pc.unique(spelled(whole(rows[table.key]))).drop_null().to_pylist()
    lacking = [label for label, at in zip(taken, table.places(taken), strict=True) if at < 0]
    return with_details(rows, action_table=table.describing([*table.labels, *sorted(lacking)]))


def content_of(batches: Any, schema: pa.Schema) -> Content:
    details = _stored(schema)
    packed = details.get("action_table")
    return Content(
        batches=batches,
        roles=details.get("roles", {}),
        shapes={name: tuple(shape) for name, shape in details.get("shapes", {}).items()},
        once_per=tuple(details.get("once_per", ())),
        action_table=unpack_action_table(packed) if packed else None,
        offers=[pa.array(offer, pa.string()) for offer in details.get("offers", ())],
        is_sparse=details.get("is_sparse", False),
    )


def _stored(schema: pa.Schema) -> dict[str, Any]:
    return dict(json.loads((schema.metadata or {}).get(DETAILS, "{}")))


def pack_action_table(table: ActionTable) -> str:
    """As text, which is the same for equal tables."""
    about, arrays = table.to_arrays()
    packed = {}
    for name, values in arrays.items():
        np.save(buffer := io.BytesIO(), values, allow_pickle=False)
        packed[name] = base64.b64encode(buffer.getvalue()).decode()
    return json.dumps(about | {"arrays": packed})


@lru_cache(maxsize=1)
def unpack_action_table(text: str | bytes) -> ActionTable:
    """Files that follow each other mostly hold the same table, and then share one object."""
    try:
        about = json.loads(text)
        arrays = {k: np.load(io.BytesIO(base64.b64decode(v))) for k, v in about["arrays"].items()}
        return ActionTable.from_arrays(about, arrays)
    except (ValueError, LookupError, TypeError, EOFError, AttributeError):
        raise pa.ArrowInvalid("its action table cannot be read") from None
