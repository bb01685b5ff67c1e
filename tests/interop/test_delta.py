"""Tables that `deltalake` wrote, updated and compacted."""

import json
import shutil
import struct
import sys
import uuid
import zlib

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from backtrail.logs import read
from backtrail.spec import LogError, OptionError

deltalake = pytest.importorskip("deltalake")

# Rows 0 to 299 earn their number. The first 50 are deleted, and 50 to 99 then earn -1.
LIVE = [-1] * 50 + list(range(100, 300))


def rows(start, stop):
    numbers = range(start, stop)
    return pa.table(
        {
            "id": numbers,
            "city": [["São Paulo", "a/b 100%", None][n % 3] for n in numbers],
            "action": [n % 2 for n in numbers],
            "reward": [float(n) for n in numbers],
        }
    )


def rewards(source, **options):
    return read(source, **options).load().reward.tolist()


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake") / "our 100% offers"
    for start in (0, 150):
        deltalake.write_deltalake(
            folder, rows(start, start + 150), mode="append", partition_by="city"
        )
    deltalake.DeltaTable(folder).update(new_values={"reward": -1.0}, predicate="id < 100")
    deltalake.DeltaTable(folder).delete("id < 50")
    return folder


def test_delta(table):
    logs = read(table)
    assert (logs.format, sorted(logs.load().reward)) == ("delta", LIVE)
    (city,) = (feature for feature in logs.spec.features if feature.name == "city")
    assert sorted(city.categories) == ["São Paulo", "a/b 100%"]
    assert sorted(rewards(table, format="parquet")) == LIVE


def test_a_compacted_table_with_a_checkpoint_has_the_same_rows(table, tmp_path):
    copy = deltalake.DeltaTable(shutil.copytree(table, tmp_path / "copy"))
    assert copy.optimize.compact()["numFilesRemoved"]
    copy.create_checkpoint()
    assert sorted(rewards(tmp_path / "copy")) == LIVE


def test_appended_rows_come_in_the_order_of_their_writing(tmp_path):
    for start in range(0, 24, 3):
        deltalake.write_deltalake(tmp_path, rows(start, start + 3), mode="append")
    assert rewards(tmp_path) == list(range(24))


def test_a_parent_folder_or_a_glob_gives_whole_tables(table, tmp_path):
    shutil.copytree(table, tmp_path / "a")
    pq.write_table(rows(1000, 1001), tmp_path / "b.parquet")
    for source in (tmp_path, tmp_path / "*", tmp_path / "**"):
        assert sorted(rewards(source)) == [*LIVE, 1000]


def test_a_part_of_a_table_is_refused(table, tmp_path):
    file = next(table.rglob("city=*/*.parquet"))
    for source in (file, file.parent, table / "*/*.parquet", table.parent / "**/*.parquet"):
        with pytest.raises(LogError, match=r"offers is a Delta table.*Give the table's own folder"):
            read(source)
    with pytest.raises(LogError, match=r"holds a Delta table.*Unpack it"):
        read(shutil.make_archive(tmp_path / "table", "zip", table))


def test_a_table_on_another_file_system(table):
    memory = fsspec.filesystem("memory")
    for file in filter(lambda path: path.is_file(), table.rglob("*")):
        memory.pipe(f"/lake/offers/{file.relative_to(table)}", file.read_bytes())
    for source in ("lake", "lake/offers", "lake/off*"):
        assert sorted(rewards(source, filesystem=memory)) == LIVE
    with pytest.raises(LogError, match="lake/offers is a Delta table"):
        read("lake/**/*.parquet", filesystem=memory)


def test_rows_that_a_deletion_vector_marks_are_left_out(tmp_path):
    """Databricks deletes in this way. The vector's bytes follow Delta's PROTOCOL.md."""
    settings = {"delta.enableDeletionVectors": "true"}
    deltalake.write_deltalake(tmp_path, rows(0, 6), configuration=settings)
    bitmap = struct.pack("<IQI IIHHI HH", 1681511377, 1, 0, 12346, 1, 0, 1, 16, 1, 4)
    content = struct.pack(">BI", 1, len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (tmp_path / f"deletion_vector_{uuid.UUID(int=0)}.bin").write_bytes(content)
    commit = tmp_path / "_delta_log" / f"{0:020}.json"
    actions = [json.loads(line) for line in commit.read_text().splitlines()]
    (added,) = (action["add"] for action in actions if "add" in action)
    added["deletionVector"] = {
        "storageType": "u",
        "pathOrInlineDv": "0" * 20,
        "offset": 1,
        "sizeInBytes": len(bitmap),
        "cardinality": 2,
    }
    commit.write_text("\n".join(map(json.dumps, actions)))
    assert rewards(tmp_path) == [0, 2, 3, 5]


def test_a_damaged_table_is_named(tmp_path):
    deltalake.write_deltalake(tmp_path / "t", rows(0, 6))
    next(tmp_path.rglob("*.parquet")).unlink()
    with pytest.raises(LogError, match=f"{tmp_path}/t cannot be read"):
        read(tmp_path / "t")
    next(tmp_path.rglob("*.json")).write_text('{"protocol":')
    with pytest.raises(LogError, match=f"{tmp_path}/t cannot be read as a Delta table"):
        read(tmp_path / "t")


def test_without_the_extra_a_table_is_refused(table, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(OptionError, match=r"is a Delta table.*pip install '.\[delta\]'"):
        read(table)


@pytest.mark.parametrize(
    ("kind", "marker"),
    [
        ("an Iceberg", "metadata/v2.metadata.json"),
        ("an Iceberg", "metadata/00001-5f0c1d2e.gz.metadata.json"),
        ("a Hudi", ".hoodie/hoodie.properties"),
    ],
)
def test_iceberg_and_hudi_are_refused_by_every_route(tmp_path, kind, marker):
    data = tmp_path / "t/data/day=1/part.parquet"
    for path in (data, tmp_path / "t" / marker):
        path.parent.mkdir(parents=True)
        path.write_text("{}")
    pq.write_table(rows(0, 6), data)
    for source in (data, *data.parents[:4], tmp_path / "*", tmp_path / "**/*.parquet"):
        with pytest.raises(LogError, match=f"^{tmp_path}/t is {kind} table.*--query"):
            read(source)


def test_columns_are_chosen_and_episodes_without_a_time_are_warned_of(table):
    logs = read(table, read_option={"columns": "id,action,reward"})
    assert ([feature.name for feature in logs.spec.features], logs.warnings) == (["id"], [])
    assert any("--time" in warning for warning in read(table, episode="id").warnings)
    with pytest.raises(LogError, match="offers cannot be read"):
        read(table, read_option={"columns": "absent"})
