"""Keeps compiled programs on disk, so that a second run with the same shapes skips compiling."""

import os
from pathlib import Path

import jax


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
        jax.config.update("jax_compilation_cache_dir", str(path))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
