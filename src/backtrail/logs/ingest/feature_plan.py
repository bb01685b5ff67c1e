"""What kind of feature each column becomes."""

import math
import shlex
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.interop.spaces import space_leaves
from backtrail.logs.ingest.cells import Cells
from backtrail.logs.ingest.column_profile import ColumnProfile
from backtrail.logs.ingest.inputs import Request
from backtrail.logs.ingest.names import ColumnNames
from backtrail.logs.ingest.profile import Profile
from backtrail.logs.ingest.roles import NONE
from backtrail.logs.ingest.spaces import match_leaves
from backtrail.spec import Feature, LogError, OptionError, ReadOptions, suggest
from backtrail.tables.arrays import to_lists, to_numpy

_SMALLEST_IMAGE = 16


@dataclass(frozen=True)
class FeaturePlan:
    feature: Feature
    """Its categories are the declared ones, if any."""
    column: str
    next_column: str | None
    dtype: type[np.generic]
    bounds: tuple[Any, Any] | None = None


def plan_features(
    request: Request, options: ReadOptions, profile: Profile, warnings: list[str]
) -> tuple[FeaturePlan, ...]:
    following = _next_columns(options, profile)
    columns = profile.names.leaves(*options.features)
    expected = _expected(request, options, profile, list(dict.fromkeys(columns)))
    spaces = _spaces(request, profile, list(expected))
    as_text = set(profile.names.leaves(*options.categories))
    as_number = set(profile.names.leaves(*options.numbers))
    named, plans = set(request.options.features), []
    for (column, known), space in zip(expected.items(), spaces, strict=True):
        found = ColumnProfile()
        for name in (column, following.get(column)):
            found.merge(profile.columns.get(name or "", ColumnProfile()))
        feature = known or Feature(name=column, kind="number")
        if column in as_text and not found.widths:
            feature = Feature(name=feature.name, kind="category")
        elif known is None and (column not in as_number or found.widths):
            if problem := _unusable(found, named=column in named):
                if column in named and found.present:
                    raise LogError(f"{profile.where}: {column!r} cannot be a feature: {problem}.")
                warnings.append(f"The column {column!r} is not taken as a feature: {problem}.")
                continue
            feature = _inferred(column, found, profile, warnings)
        plan = FeaturePlan(
            feature.model_copy(update={"categories": ()}),
            column,
            following.get(column),
            np.uint8 if feature.kind == "image" else _float_type(found),
        )
        strict = request.observation_space is not None
        plans.append(plan if space is None else _declared(plan, space, strict, known is not None))
        lacking = sorted(profile.sources.keys() - profile.columns.get(column, found).files)
        if lacking and not (profile.is_sparse or _has_agents(request, options)):
            warnings.append(
                f"The feature {column!r} is missing from {len(lacking):,} of "
                f"{len(profile.sources):,} files, such as {profile.sources[lacking[0]]}."
            )
    return tuple(plans)


def _has_agents(request: Request, options: ReadOptions) -> bool:
    remembered = request.remembered.agent if request.remembered else None
    return any(agent not in (None, NONE) for agent in (options.agent, remembered))


def _float_type(found: ColumnProfile) -> type[np.generic]:
    narrow = found.kind == "boolean" or found.types <= {"float32", "boolean", "byte"}
    return np.float32 if narrow else np.float64


def _expected(
    request: Request, options: ReadOptions, profile: Profile, columns: list[str]
) -> dict[str, Feature | None]:
    """Each column, with the feature that a policy knows it as."""
    known = request.spec.features if request.spec else ()
    names = ColumnNames(columns)
    found = {names.find(feature.name) or feature.name: feature for feature in known}
    if request.remembered is None or request.spec is None:
        return {column: found.get(column) for column in columns}
    lacking = [name for name in found if name not in profile.columns and not profile.is_sparse]
    renamed = request.options.features or profile.roles.get("features")
    if lacking and renamed and len(columns) == len(known):
        others = iter([column for column in columns if column not in found])
        return {next(others) if name in lacking else name: found[name] for name in found}
    # Agents may differ in their features, and some of them may not be in these rows.
    if lacking and (not _has_agents(request, options) or len(lacking) == len(found)):
        hint = suggest(lacking[0], profile.columns, "columns")
        raise LogError(f"{profile.where}: the policy needs the feature {lacking[0]!r}. {hint}")
    return dict(found)


def _next_columns(options: ReadOptions, profile: Profile) -> dict[str, str]:
    names = [name for name in options.next_features if profile.names.leaves(name)]
    if not names:
        return {}
    features = profile.names.leaves(*options.features)
    if len(names) == len(options.features):
        pairs = list(zip(options.features, names, strict=True))
    elif len(names) == 1 and len(tops := {leaf.split(".")[0] for leaf in features}) == 1:
        pairs = [(tops.pop(), names[0])]
    else:
        pairs = [(name, f"{names[0]}.{name}") for name in options.features]
    following = {
        leaf: later + leaf.removeprefix(name)
        for name, later in pairs
        for leaf in profile.names.leaves(name)
    }
    for leaf in features:
        if following[leaf] not in profile.columns and profile.columns[leaf].present:
            if not any(profile.columns[x].present for x in profile.names.leaves(*names)):
                return {}
            raise OptionError(
                f"--next-features has no column for the feature {leaf!r}. Name one for each "
                f"feature, in their order: {', '.join(options.features)}."
            )
    return following


def _unusable(found: ColumnProfile, named: bool) -> str | None:
    if found.kind == "empty" or (found.kind == "list" and not max(found.widths)):
        return "it has no values"
    if found.kind == "time" and not named:
        return "it holds times. Name it in --time, --features or --ignore"
    if found.kind == "list" and found.types & {"text", "time"} and not found.seen["text"]:
        return "it holds lists of text"
    if found.seen["objects"] and len(found.widths) > 1:
        return "its lists differ in length"
    return "it holds neither numbers nor text" if found.kind == "other" else None


def _inferred(column: str, found: ColumnProfile, profile: Profile, warnings: list[str]) -> Feature:
    seen = found.seen
    if found.kind == "list":
        shape = profile.shapes.get(column, ())
        shape = shape if shape and math.prod(shape) == max(found.widths) else (max(found.widths),)
        is_image = found.types == {"byte"} and len(shape) in (2, 3)
        if not is_image and len(shape) in (2, 3) and sorted(shape)[-2] >= _SMALLEST_IMAGE:
            warnings.append(
                f"The feature {column!r}, of shape {shape}, is read as a plain vector. If it is an "
                "image, store it as uint8 in 0..255."
            )
        return Feature(name=column, kind="image" if is_image else "vector", shape=shape)
    if found.kind == "boolean":
        return Feature(name=column, kind="boolean")
    if found.kind != "text":
        if seen["marker"]:
            warnings.append(
                f"The feature {column!r} has {seen['marker']:,} cells such as NA or #N/A, "
                "which count as missing."
            )
        return Feature(name=column, kind="number")
    if "no_list" in found.examples:
        raise LogError(
            f"{found.examples['no_list']} is not a list like the column's others. Write it like "
            f"[1.5, 2], or give --categories {shlex.quote(column)} to read the column as text."
        )
    numbers = found.present - seen["text"] + seen["number"]
    mixed = seen["untyped"] or found.types != {"text"}
    if (
        mixed
        and 2 * numbers > found.present
        and not seen["padded"]
        and "no_number" in found.examples
    ):
        if seen["fraction"] or seen["distinct"] > 100 or found.types & {"float32", "float64"}:
            raise LogError(
                f"{found.examples['no_number']} is not a number, as most of the column is. Correct "
                f"or empty the cell, or give --categories {shlex.quote(column)} to read the column as text."
            )
        warnings.append(
            f"{found.examples['no_number']} is not a number, so the whole column is read as categories."
        )
    elif not mixed and numbers == found.present and not (seen["padded"] or seen["long"]):
        warnings.append(
            f"The feature {column!r} holds whole numbers stored as text, which are read as "
            f"categories. Say which they are with --numbers {shlex.quote(column)} "
            f"or --categories {shlex.quote(column)}."
        )
    elif 2 * (seen["amount"] + (seen["spaced"] if seen["distinct"] > 20 else 0)) > found.present:
        warnings.append(
            f"The feature {column!r} is read as categories. If it holds amounts in one unit, give "
            f"--numbers {shlex.quote(column)}."
        )
    return Feature(name=column, kind="category")


def _spaces(request: Request, profile: Profile, columns: list[str]) -> list[Any]:
    if request.observation_space is None:
        space = profile.observation_space
        fits = space is not None and not request.options.features
        return (fits and match_leaves(space, columns)) or [None] * len(columns)
    space = request.observation_space
    if spaces := match_leaves(space, columns):
        return spaces
    if hasattr(space, "low") and space.shape == (len(columns),):
        bounds = zip(space.low, space.high, strict=True)
        return [type(space)(low, high, (), space.dtype) for low, high in bounds]
    raise LogError(
        f"{profile.where}: the observation space has {len(space_leaves(space))} parts, but the "
        f"features are: {', '.join(columns)}."
    )


def _declared(plan: FeaturePlan, space: Any, strict: bool, settled: bool) -> FeaturePlan:
    """A space from the user is checked. One from a file only tells shapes and kinds."""
    feature, dtype, bounds = plan.feature, plan.dtype, None
    shape = tuple(space.shape or ())
    if math.prod(shape) != feature.size:
        if not strict:
            return plan
        raise LogError(
            f"The feature {feature.name!r} has {feature.size} values per row, but the observation "
            f"space has shape {shape}."
        )
    if hasattr(space, "low"):
        bounds = space.low.ravel(), space.high.ravel()
        if feature.shape and shape and not settled:
            is_image = space.dtype == np.uint8 and len(shape) in (2, 3)
            feature = Feature(
                name=feature.name, kind="image" if is_image else "vector", shape=shape
            )
            dtype = np.uint8 if is_image else np.float32 if dtype is np.uint8 else dtype
    elif hasattr(space, "start"):
        size = np.ravel(getattr(space, "nvec", getattr(space, "n", 0)))
        bounds = np.ravel(space.start), np.ravel(space.start) + size - 1
        # The numbers of a Discrete space are names. With two of them that makes no difference.
        if not shape and size[0] > 2 and not settled and not feature.shape:
            names = tuple(map(str, range(int(space.start), int(space.start + size[0]))))
            feature = Feature(name=feature.name, kind="category", categories=names)
    return FeaturePlan(feature, plan.column, plan.next_column, dtype, bounds if strict else None)


def feature_column(cells: Cells, name: str, wanted: FeaturePlan, ragged: bool) -> pa.Array:
    """The column `name` as the feature. Only `ragged` rows may lack an image or part of a vector."""
    feature, outside = wanted.feature, "is outside the observation space"
    if feature.kind == "category":
        text = cells.text(name)
        if feature.categories and wanted.bounds:
            unknown = pc.and_not(text.is_valid(), pc.is_in(text, pa.array(feature.categories)))
            cells.check(name, unknown, outside)
        return text
    kind = pa.from_numpy_dtype(wanted.dtype)
    if feature.shape:
        if feature.kind == "image" and name == wanted.column and not ragged:
            cells.require(name, cells.raw(name), "image")
        values = cells.vectors(name, feature.size, wanted.dtype, ragged)
    else:
        flags = cells.flags(name).cast(kind) if feature.kind == "boolean" else None
        values = to_numpy(cells.numbers(name, kind) if flags is None else flags)
        values = (
            np.nan_to_num(values, posinf=np.inf, neginf=-np.inf)
            if cells.profile.is_sparse
            else values
        )
        cells.finite(name, values)
    if wanted.bounds:
        low, high = (np.asarray(bound, np.float32) for bound in wanted.bounds)
        entries = values.reshape(cells.rows, -1).astype(np.float32)
        cells.check(name, ((entries < low) | (entries > high)).any(axis=1), outside)
    return to_lists(values) if feature.shape else pa.array(values)
