import os

from jax._src.compilation_cache import compress_executable

from backtrail.models.cache import tidy


def test_versions_cut_off_entries_go_and_the_cache_keeps_to_its_limit(tmp_path):
    whole = compress_executable(bytes(range(256)) * 4)
    entries = {"old-cache": whole, "used-cache": whole, "notes": whole, "cut-cache": whole[:99]}
    for used_at, (name, content) in enumerate(entries.items(), 1):
        (tmp_path / name).write_bytes(content)
        os.utime(tmp_path / name, (used_at, used_at))
    tidy(tmp_path, most_bytes=len(whole) + 100)
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"used-cache", "notes"}
    (tmp_path / "used-cache").write_bytes(b"")
    tidy(tmp_path)
    assert not (tmp_path / "used-cache").exists()
