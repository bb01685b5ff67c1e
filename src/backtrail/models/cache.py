"""Keeps compiled programs on disk, so that a second run with the same shapes skips compiling."""

import os
from contextlib import suppress
from pathlib import Path

import jax
from jax._src.compilation_cache import decompress_executable

MOST_BYTES = 500_000_000


def use_compilation_cache() -> None:
    """Use `$BACKTRAIL_CACHE` (`off` for none) or the user's cache folder, unless JAX already has one."""
    folder = os.environ.get("BACKTRAIL_CACHE")
    if folder == "off" or jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        path = Path(folder) if folder else home / "backtrail"
        # Whoever can write here decides what runs, so the folder is the user's alone.
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return
    if os.access(path, os.W_OK):
        with suppress(OSError):  # Another process may be tidying too.
            tidy(path)
        jax.config.update("jax_compilation_cache_dir", str(path))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)


def tidy(folder: Path, most_bytes: int = MOST_BYTES) -> None:
    """Delete the least recently used entries beyond the limit, and new ones that were cut off.

    JAX never replaces a damaged entry, and its own limit fails on entries written without one.
    """
    marker = folder / ".tidied"
    tidied_at = marker.stat().st_mtime if marker.exists() else 0
    marker.touch()
    entries = {path: path.stat() for path in folder.glob("*-cache")}
    room = most_bytes
    for path in sorted(entries, key=lambda path: entries[path].st_atime, reverse=True):
        room -= entries[path].st_size
        if room < 0 or (entries[path].st_mtime >= tidied_at and not _is_whole(path)):
            path.unlink(missing_ok=True)


def _is_whole(entry: Path) -> bool:
    try:
        return bool(decompress_executable(entry.read_bytes()))
    except Exception:  # Each of JAX's compressors has an error of its own.
        return False
