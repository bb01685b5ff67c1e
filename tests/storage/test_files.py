import bz2
import gzip
import lzma
import os
import pickle
import zipfile

import fsspec
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import fs

from backtrail.spec import LogError, OptionError, limits
from backtrail.storage import Location, distinct, find_files, list_files

TEXT = b"".join(b"%d,%d\n" % (i, i * i) for i in range(300))
PACKERS = {
    "gzip": gzip.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def names(sources, **options):
    return [file.name for file in list_files(sources, **options)]


def test_folders_list_in_natural_order_without_markers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make(
        tmp_path / "logs",
        *("part-10.csv", "part-2.csv", "deep/part-1.csv", "_SUCCESS", ".part-2.csv.crc"),
        *("_temporary/0/part-3.csv", "part-4.csv.tmp", "~$book.xlsx", "README.md"),
    )
    assert names("logs") == ["logs/deep/part-1.csv", "logs/part-2.csv", "logs/part-10.csv"]
    assert names("logs/_SUCCESS") == ["logs/_SUCCESS"]
    assert names(["logs/part-10.csv", "logs"])[:2] == ["logs/part-10.csv", "logs/deep/part-1.csv"]
    assert len(names(["logs/part-10.csv", "logs"])) == 3


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.csv", ["a.csv", "b[1].csv"]),
        ("**/?.csv", ["a.csv", "x/c.csv", "x/y/d.csv"]),
        ("x/*", ["x/c.csv", "x/y/d.csv"]),
        ("b[1].csv", ["b[1].csv"]),
        ("local://x/*.csv", ["local://x/c.csv"]),
    ],
)
def test_globs(tmp_path, monkeypatch, pattern, expected):
    make(tmp_path / "odd[folder]", "a.csv", "b[1].csv", "x/c.csv", "x/y/d.csv")
    monkeypatch.chdir(tmp_path / "odd[folder]")
    assert names(pattern) == expected


def test_local_urls(tmp_path):
    make(tmp_path, "a b.csv")
    for url in ((tmp_path / "a b.csv").as_uri(), f"local://{tmp_path}/a b.csv"):
        assert list_files(url)[0].head() == b"a b.csv"


def test_nothing_found_is_an_error(tmp_path):
    make(tmp_path, "decisions.csv", "empty/_SUCCESS")
    with pytest.raises(LogError, match=r"no such file.*Did you mean 'decisions.csv'"):
        list_files(tmp_path / "decision.csv")
    with pytest.raises(LogError, match="no log files here"):
        list_files(tmp_path / "empty")
    with pytest.raises(LogError, match="no log files match"):
        list_files(tmp_path / "*.parquet")


def test_partitions_come_from_the_path(tmp_path):
    root = tmp_path / "job=7" / "out"
    make(root, "day=1/city=S%C3%A3o%2FPaulo/a", "day=1/city=__HIVE_DEFAULT_PARTITION__/a")
    expected = [{"day": "1", "city": "São/Paulo"}, {"day": "1", "city": None}]
    for source in (root, root / "day=1", root / "day=*"):
        assert [file.partitions for file in list_files(source)] == expected


@pytest.mark.parametrize("packer", PACKERS)
def test_compression_is_known_by_content(tmp_path, packer):
    (tmp_path / "log").write_bytes(PACKERS[packer](TEXT))
    (file,) = list_files(tmp_path / "log")
    assert file.head(4) == TEXT[:4]
    assert file.local().read_bytes() == TEXT
    copy = file.local()
    assert pickle.loads(pickle.dumps(file)).local() != copy
    del file
    assert not copy.exists()


def test_a_zip_archive_is_a_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "logs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("day=1/10.csv.gz", gzip.compress(TEXT))
        archive.writestr("day=1/9.csv", "nine")
        archive.writestr("__MACOSX/day=1/._9.csv", "junk")
    nine, ten = list_files(tmp_path / "logs.zip")
    assert (nine.head(), nine.partitions) == (b"nine", {"day": "1"})
    assert (ten.head(), ten.suffix) == (TEXT, ".csv")


@given(st.sampled_from([*PACKERS, "zip"]), st.floats(0.05, 0.99))
def test_a_cut_off_archive_is_named(tmp_path_factory, packer, share):
    path = tmp_path_factory.mktemp("cut") / "log.bin"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.csv", TEXT)
    packed = path.read_bytes() if packer == "zip" else PACKERS[packer](TEXT)
    path.write_bytes(packed[: int(share * len(packed))])
    with pytest.raises(LogError, match=r"log\.bin.*cut off"):
        list_files(path)[0].local()


def test_excessive_expansion_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION", 2**16)
    (tmp_path / "a.gz").write_bytes(gzip.compress(bytes(2**22)))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", bytes(2**22))
    for name in ("a.gz", "a.zip"):
        with pytest.raises(LogError, match=f"{name}.*over the limit"):
            list_files(tmp_path / name)[0].local()


def test_second_deliveries_and_empty_files_are_left_out(tmp_path):
    long = TEXT * 40
    contents = {"a": long, "b": gzip.compress(long), "c": long + b"1,1\n", "d": b"", "k=1/e": long}
    make(tmp_path, *contents)
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    kept, warnings = distinct(list_files(tmp_path))
    assert [file.full_path.name for file in kept] == ["a", "c", "e"]
    assert warnings == [
        f"Skipped as empty: {tmp_path}/d.",
        f"Delivered twice, counted once: {tmp_path}/b (the same as {tmp_path}/a).",
    ]


def test_a_token_in_a_url_is_not_shown():
    assert str(Location("https://token@host/a.csv")) == "https://host/a.csv"


def test_unknown_schemes_and_options_list_the_known():
    with pytest.raises(OptionError, match=r"^ftp://host/a: .*s3://, gs://, abfs://"):
        Location("ftp://me:secret@host/a").exists()
    with pytest.raises(OptionError, match="Did you mean 'secret_key'") as refusal:
        Location("s3://bucket/a", {"secert_key": "hunter2"}).exists()
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("kind", ["fsspec", "pyarrow"])
def test_folders_are_replaced_on_any_file_system(tmp_path, kind):
    system = fsspec.filesystem("memory")
    if kind == "pyarrow":
        system = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    target = f"{tmp_path.name}/policy"
    for content in (["a", "old/b"], ["a", "c"]):
        with Location(target, filesystem=system).uploading(last="a") as draft:
            make(draft, *content)
    with pytest.raises(RuntimeError), Location(target, filesystem=system).uploading() as draft:
        make(draft, "unfinished")
        raise RuntimeError
    assert Location(tmp_path.name, filesystem=system).entries() == ["policy/a", "policy/c"]
    assert [file.head() for file in find_files(f"{target}/*", filesystem=system)] == [b"a", b"c"]
    with Location(target, filesystem=system).downloaded() as copy:
        assert (copy / "c").read_text() == "c"


def test_a_pipe_is_refused_rather_than_waited_on(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(LogError, match="is a pipe"):
        list_files(tmp_path / "pipe")
