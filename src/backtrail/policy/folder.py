"""A policy's folder: JSON and safetensors, written all or nothing, and read without running any of it."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from backtrail import storage as files
from backtrail._version import __version__
from backtrail.coding import Coding
from backtrail.episodes import Column
from backtrail.models import ActorConfig, ModelSpec, weights_of, with_weights
from backtrail.policy.decider import Component, Decider
from backtrail.policy.learner import Content, Learner
from backtrail.spec import BacktrailError, PolicyError, ReadOptions, check_version
from backtrail.spec.plain import plain
from backtrail.storage.locations import Location, StorageOptions, storage_errors

if TYPE_CHECKING:
    from backtrail.policy.policy import Policy

FORMAT, FORMAT_VERSION = "backtrail policy", 1
MANIFEST, WEIGHTS = "policy.json", "weights.safetensors"
TRAINING, TRAINED_ON = "training.json", "trained_on.safetensors"
LEARNER_INFO, LEARNER_ARRAYS = "learner.json", "learner.safetensors"
_CHECKED = (WEIGHTS, TRAINED_ON, LEARNER_INFO, LEARNER_ARRAYS)


def describe(deciders: Mapping[str, Decider]) -> dict[str, Any]:
    return {
        name: {
            "explore": float(decider.explore),
            "coding": decider.coding.model_dump(mode="json"),
            "components": [
                {
                    "share": float(c.share),
                    "sample": c.sample,
                    "model": c.config.model_dump(mode="json"),
                }
                for c in decider.components
            ],
        }
        for name, decider in deciders.items()
    }


def weights(deciders: Mapping[str, Decider]) -> dict[str, Column]:
    return {
        f"{name}/{place}/{path}": values
        for name, decider in deciders.items()
        for place, component in enumerate(decider.components)
        for path, values in weights_of(component.actor).items()
    }


class _Folder:
    """A place on any file system that may hold a policy."""

    def __init__(self, path: Location, storage_options: StorageOptions, filesystem: Any) -> None:
        self.name = files.redact(path)
        self.system, self.inner = files.resolve(path, storage_options, filesystem)

    def open(self, name: str) -> Any:
        """The open file, or None if there is none."""
        with storage_errors(f"{self.name}/{name}", "read"):
            if self.system.get_file_info(path := f"{self.inner}/{name}").is_file:
                return self.system.open_input_file(path)
        return None

    def content(self, name: str, file: Any, digest: str | None = None) -> bytes:
        if file is None:
            raise PolicyError(f"The policy {self.name} is damaged: {name} is missing.")
        with storage_errors(f"{self.name}/{name}", "read"):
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


def is_policy(
    path: Location, storage_options: StorageOptions = None, filesystem: Any = None
) -> bool:
    return _Folder(path, storage_options, filesystem).manifest() is not None


def check_writable(
    path: Location, storage_options: StorageOptions = None, filesystem: Any = None
) -> None:
    """Raise `PolicyError` unless a policy may be saved here: call it before long work."""
    shown, held = files.redact(path), files.entries(path, storage_options, filesystem)
    if held is None:
        raise PolicyError(f"{shown} is a file, and a policy is a folder. Choose another path.")
    if held and not is_policy(path, storage_options, filesystem):
        raise PolicyError(
            f"{shown} is not a policy and holds other files (such as {held[0]}), so it is left "
            "as it is. Choose a new or empty folder."
        )
    if (local := files.local_path(path, filesystem)) is not None:
        parent = next((above for above in local.resolve().parents if above.exists()), local)
        if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise PolicyError(f"Cannot save to {shown}: {parent} is not a writable folder.")


def save(
    policy: "Policy",
    path: Location,
    storage_options: StorageOptions,
    filesystem: Any,
    extra_files: Mapping[str, Path],
) -> None:
    check_writable(path, storage_options, filesystem)
    contents = {
        WEIGHTS: _pack(weights(policy.deciders)),
        TRAINED_ON: _pack({"identities": np.asarray(policy.trained_on, np.uint64)}),
        TRAINING: _json(policy.training),
    }
    if policy.learner is not None:
        contents[LEARNER_INFO] = _json(policy.learner.info)
        contents[LEARNER_ARRAYS] = _pack(policy.learner.arrays)
    earlier = _Folder(path, storage_options, filesystem).manifest()
    with files.uploading(path, storage_options, filesystem, last=MANIFEST) as draft:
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
            "gamma": policy.gamma,
            "read_options": policy.read_options.model_dump(mode="json", exclude_unset=True),
            "policy_of": dict(policy.policy_of),
            "files": sorted(
                f.relative_to(draft).as_posix() for f in draft.rglob("*") if f.is_file()
            ),
            "sha256": {
                k: hashlib.sha256(v).hexdigest() for k, v in contents.items() if k in _CHECKED
            },
            "deciders": describe(policy.deciders),
        }
        (draft / MANIFEST).write_bytes(_json(manifest))
        if earlier is not None:
            ours = {MANIFEST, *earlier.get("files", ())}
            if (
                files.local_path(path, filesystem)
                or set(files.entries(path, storage_options, filesystem) or ()) - ours
            ):
                with files.downloaded(path, storage_options, filesystem) as old:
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


def load(path: Location, storage_options: StorageOptions, filesystem: Any) -> dict[str, Any]:
    """The fields of the `Policy` saved at `path`."""
    folder = _Folder(path, storage_options, filesystem)
    if (manifest := folder.manifest()) is None:
        raise PolicyError(_why_not(folder, files.exists(path, storage_options, filesystem)))
    check_version(manifest.get("format_version"), FORMAT_VERSION, f"The policy {folder.name}")
    with folder.reading():
        digests = manifest["sha256"]

        def read(name: str) -> bytes:
            return folder.content(name, folder.open(name), digests.get(name))

        arrays = safetensors.numpy.load(read(WEIGHTS))
        return {
            "deciders": {k: _decider(k, v, arrays) for k, v in manifest["deciders"].items()},
            "policy_of": dict(manifest["policy_of"]),
            "read_options": ReadOptions.parse(manifest["read_options"]),
            "gamma": float(manifest["gamma"]),
            "trained_on": safetensors.numpy.load(read(TRAINED_ON))["identities"],
            "training": dict(json.loads(read(TRAINING))),
            "learner": _learner(folder, digests),
        }


def _why_not(folder: _Folder, exists: bool) -> str:
    if not exists:
        return f"There is no policy at {folder.name}: no such folder."
    if folder.open(WEIGHTS) is not None:
        return f"The policy {folder.name} is damaged: {MANIFEST} is missing or cannot be read."
    if folder.open("backtrail.toml") is not None:
        return f"{folder.name} is a project. Its live policy is {folder.name.rstrip('/')}/current."
    return f"{folder.name} is not a policy. Give the folder that `backtrail train --out` wrote."


def _decider(name: str, description: Mapping[str, Any], arrays: Mapping[str, Column]) -> Decider:
    coding, components = Coding.model_validate(description["coding"]), []
    for place, stored in enumerate(description["components"]):
        config, prefix = ActorConfig.model_validate(stored["model"]), f"{name}/{place}/"
        if not _fits(config, coding):
            raise PolicyError("its networks do not fit its features and actions, so it is damaged.")
        own = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
        actor = with_weights(config.build(), own)
        components.append(Component(config, actor, float(stored["share"]), bool(stored["sample"])))
    return Decider(coding, tuple(components), float(description["explore"]))


def _fits(config: ActorConfig, coding: Coding) -> bool:
    entries = sum(feature.size for feature in coding.numeric_features)
    given = config.encoder.inputs
    return (
        len(coding.centre) == len(coding.scale) == entries
        and all(0 <= place < entries for place in coding.flagged)
        and given
        == ModelSpec.of(coding, given.frames, given.previous_action, given.previous_reward)
    )


def _learner(folder: _Folder, digests: Mapping[str, str]) -> Learner | None:
    """Its files are opened now and read when needed, so the folder may move or be replaced meanwhile.

    They may also have been deleted to save space, which leaves a policy that can still act.
    """
    opened = {name: folder.open(name) for name in (LEARNER_INFO, LEARNER_ARRAYS) if name in digests}
    if not opened or None in opened.values():
        return None

    def read() -> Content:
        with folder.reading():
            info, arrays = (folder.content(k, file, digests[k]) for k, file in opened.items())
            return json.loads(info), safetensors.numpy.load(arrays)

    return Learner.deferred(read)
