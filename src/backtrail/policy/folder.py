"""A policy's folder: JSON and safetensors, written all or nothing, and read without running any of it."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from backtrail._version import __version__
from backtrail.episodes import Column
from backtrail.policy.carried import Content, Deferred, LearnerState
from backtrail.policy.scorer import below
from backtrail.policy.stored import restore_subpolicies, store_subpolicies
from backtrail.spec import BacktrailError, PolicyError, ReadOptions, check_version
from backtrail.spec.plain import plain
from backtrail.storage import AnyPath, Location, StorageOptions

FORMAT, FORMAT_VERSION = "backtrail policy", 2
MANIFEST, WEIGHTS = "policy.json", "weights.safetensors"
TRAINING, TRAINED_ON = "training.json", "trained_on.safetensors"
LEARNER = "learner.json", "learner.safetensors"
STAGES = "stages.json", "stages.safetensors"

Loaded = TypeVar("Loaded")


class _Folder:
    """A place on any file system that may hold a policy."""

    def __init__(self, location: Location) -> None:
        self.location, self.name = location, str(location)

    def open(self, name: str) -> Any:
        """The open file, or None if there is none."""
        file = self.location / name
        return file.open() if file.is_file() else None

    def content(self, name: str, file: Any, digest: str | None = None) -> bytes:
        if file is None:
            raise PolicyError(f"The policy {self.name} is damaged: {name} is missing.")
        with (self.location / name).errors("read"):
            content = bytes(file.read_at(file.size(), 0))
        if digest is not None and hashlib.sha256(content).hexdigest() != digest:
            raise PolicyError(
                f"The policy {self.name} is damaged: {name} is not the file that was saved. "
                "Copy the whole folder again."
            )
        return content

    def manifest(self) -> dict[str, Any] | None:
        """None unless this is a policy's folder. Other programs write a policy.json too."""
        if (file := self.open(MANIFEST)) is None:
            return None
        try:
            manifest = json.loads(self.content(MANIFEST, file))
        except (ValueError, RecursionError):
            return None
        return manifest if isinstance(manifest, dict) and manifest.get("format") == FORMAT else None

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except BacktrailError as error:
            if self.name in str(error):
                raise
            raise PolicyError(f"The policy {self.name} cannot be loaded: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
            detail = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            raise PolicyError(f"The policy {self.name} is damaged ({detail}).") from None

    def deferred(
        self, names: Sequence[str], digests: Mapping[str, str]
    ) -> Callable[[], Content] | None:
        """A JSON file and its arrays, opened now and read later, so the folder may move meanwhile.

        They may also have been deleted to save space, which leaves a policy that can still act.
        """
        opened = {name: self.open(name) for name in names if name in digests}
        if not opened or None in opened.values():
            return None

        def read() -> Content:
            with self.reading():
                info, arrays = (self.content(k, file, digests[k]) for k, file in opened.items())
                return json.loads(info), safetensors.numpy.load(arrays)

        return read


def is_policy(
    path: AnyPath, storage_options: StorageOptions = None, filesystem: Any = None
) -> bool:
    return _Folder(Location(path, storage_options, filesystem)).manifest() is not None


def check_writable(
    path: AnyPath, storage_options: StorageOptions = None, filesystem: Any = None
) -> None:
    """Raise `PolicyError` unless a policy may be saved here: call it before long work."""
    location = Location(path, storage_options, filesystem)
    held = location.entries()
    if held is None:
        raise PolicyError(f"{location} is a file, and a policy is a folder. Choose another path.")
    if held and not is_policy(location):
        raise PolicyError(
            f"{location} is not a policy and holds other files (such as {held[0]}), so it is left "
            "as it is. Choose a new or empty folder."
        )
    if (local := location.local) is not None:
        parent = next((above for above in local.resolve().parents if above.exists()), local)
        if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise PolicyError(f"Cannot save to {location}: {parent} is not a writable folder.")


def save(fields: Mapping[str, Any], location: Location, extra_files: Mapping[str, Path]) -> None:
    """Write the fields of a `Policy`."""
    check_writable(location)
    weights: dict[str, Column] = {}
    subpolicies = store_subpolicies(fields["subpolicies"], weights)
    contents = {
        WEIGHTS: _pack(weights),
        TRAINED_ON: _pack(_pack_seen(fields)),
        TRAINING: _json(fields["training"]),
    }
    if (learner := fields["learner"]) is not None:
        contents |= zip(LEARNER, (_json(learner.info), _pack(learner.arrays)), strict=True)
    if fields["stages"]:
        contents |= zip(STAGES, _pack_stages([vars(s) for s in fields["stages"]]), strict=True)
    earlier = _Folder(location).manifest()
    with location.uploading(last=MANIFEST) as draft:
        draft.mkdir()
        for name, source in extra_files.items():
            if not (draft / name).resolve().is_relative_to(draft.resolve()):
                raise PolicyError(f"The extra file {name!r} would lie outside the policy's folder.")
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if Path(source).is_dir() else shutil.copyfile)(source, draft / name)
        for name, content in contents.items():
            (draft / name).write_bytes(content)
        manifest = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "written_by": f"backtrail {__version__}",
            "gamma": fields["gamma"],
            "read_options": fields["read_options"].model_dump(mode="json", exclude_unset=True),
            "policy_of": dict(fields["policy_of"]),
            "files": sorted(
                f.relative_to(draft).as_posix() for f in draft.rglob("*") if f.is_file()
            ),
            "sha256": {
                k: hashlib.sha256(v).hexdigest() for k, v in contents.items() if k != TRAINING
            },
            "deciders": subpolicies,
        }
        (draft / MANIFEST).write_bytes(_json(manifest))
        if earlier is not None:
            ours = {MANIFEST, *earlier.get("files", ())}
            if location.local or set(location.entries() or ()) - ours:
                with location.downloaded() as old:
                    _carry_over(old, draft, ours)


def _carry_over(old: Path, draft: Path, ours: set[str]) -> None:
    """Whatever a user put into the earlier policy's folder stays there."""
    for source in sorted(old.rglob("*")):
        name = source.relative_to(old).as_posix()
        is_folder = source.is_dir() and not source.is_symlink()
        if name in ours or (is_folder and any(source.iterdir())):
            continue
        target = draft / name
        while os.path.lexists(target) and not (is_folder and target.is_dir()):
            target = target.with_name(f"{target.name}.kept")
        target.parent.mkdir(parents=True, exist_ok=True)
        if is_folder:
            target.mkdir(exist_ok=True)
            continue
        try:  # A link costs nothing, and a program that has the file open goes on writing to it.
            os.link(source, target, follow_symlinks=False)
        except (OSError, NotImplementedError):
            shutil.copy2(source, target, follow_symlinks=False)


def _json(value: Any) -> bytes:
    return json.dumps(plain(value), indent=1).encode() + b"\n"


def _pack(arrays: Mapping[str, Column]) -> bytes:
    # safetensors would write a transposed array's memory as it lies.
    return safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in arrays.items()})


def _pack_seen(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Column]:
    seen = {"identities": fields["trained_on"], "fingerprints": fields["fingerprints"]}
    return {prefix + name: np.asarray(hashes, np.uint64) for name, hashes in seen.items()}


def _read_seen(arrays: Mapping[str, Column]) -> dict[str, Column]:
    fingerprints = arrays.get("fingerprints", np.zeros(0, np.uint64))
    return {"trained_on": arrays["identities"], "fingerprints": fingerprints}


def _pack_stages(stages: Sequence[Mapping[str, Any]]) -> tuple[bytes, bytes]:
    arrays: dict[str, Column] = {}
    described = []
    for place, stage in enumerate(stages):
        arrays |= _pack_seen(stage, f"{place}.")
        subpolicies = store_subpolicies(stage["subpolicies"], arrays, f"{place}/")
        described.append({"policy_of": dict(stage["policy_of"]), "deciders": subpolicies})
    return _json({"stages": described}), _pack(arrays)


def load(location: Location, make: Callable[..., Loaded]) -> Loaded:
    """The policy saved there, which `make` builds from its fields."""
    folder = _Folder(location)
    if (manifest := folder.manifest()) is None:
        raise PolicyError(_why_not(folder))
    check_version(manifest.get("format_version"), FORMAT_VERSION, f"The policy {folder.name}")
    with folder.reading():
        digests = manifest["sha256"]

        def read(name: str) -> bytes:
            return folder.content(name, folder.open(name), digests.get(name))

        weights, seen = (safetensors.numpy.load(read(name)) for name in (WEIGHTS, TRAINED_ON))
        learner, stages = folder.deferred(LEARNER, digests), folder.deferred(STAGES, digests)
        options = ReadOptions.parse(manifest["read_options"])

        def build(
            described: Mapping[str, Any], arrays: Mapping[str, Column], **fields: Any
        ) -> Loaded:
            return make(
                subpolicies=restore_subpolicies(described["deciders"], arrays),
                policy_of=dict(described["policy_of"]),
                read_options=options,
                gamma=float(manifest["gamma"]),
                **fields,
            )

        def read_stages(info: Mapping[str, Any], arrays: Mapping[str, Column]) -> list[Loaded]:
            with folder.reading():
                return [
                    build(own, below(f"{at}/", arrays), **_read_seen(below(f"{at}.", arrays)))
                    for at, own in enumerate(info["stages"])
                ]

        return build(
            manifest,
            weights,
            training=dict(json.loads(read(TRAINING))),
            learner=learner and LearnerState.deferred(learner),
            stages=Deferred(lambda: read_stages(*stages())) if stages else (),
            **_read_seen(seen),
        )


def _why_not(folder: _Folder) -> str:
    if not folder.location.exists():
        return f"There is no policy at {folder.name}: no such folder."
    if folder.open(WEIGHTS) is not None:
        return f"The policy {folder.name} is damaged: {MANIFEST} is missing or cannot be read."
    if folder.open("backtrail.toml") is not None:
        return f"{folder.name} is a project. Its live policy is {folder.name.rstrip('/')}/current."
    return f"{folder.name} is not a policy. Give the folder that `backtrail train --out` wrote."
