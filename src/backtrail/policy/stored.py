"""Deciders as JSON and named arrays, and back."""

from collections.abc import Mapping
from typing import Any

from backtrail.coding import Coding
from backtrail.episodes import Column
from backtrail.policy.decider import Component, Decider
from backtrail.policy.scorer import restore, store


def store_deciders(
    deciders: Mapping[str, Decider], arrays: dict[str, Column], prefix: str = ""
) -> dict[str, Any]:
    """Their description. Their arrays go into `arrays`."""
    return {name: _store(own, f"{prefix}{name}/", arrays) for name, own in deciders.items()}


def restore_deciders(
    described: Mapping[str, Any], arrays: Mapping[str, Column]
) -> dict[str, Decider]:
    return {name: _restore(own, f"{name}/", arrays) for name, own in described.items()}


def _store(decider: Decider, prefix: str, arrays: dict[str, Column]) -> dict[str, Any]:
    components = []
    for place, component in enumerate(decider.components):
        entry: dict[str, Any] = {"share": float(component.share), "sample": component.sample}
        first = [other.scorer is component.scorer for other in decider.components].index(True)
        if first < place:
            entry["scorer_of"] = first
        else:
            entry |= store(component.scorer, f"{prefix}{place}/", arrays)
        if component.offsets is not None:
            entry["offsets"] = store(component.offsets, f"{prefix}{place}.offsets/", arrays)
        components.append(entry)
    coding = decider.coding.model_dump(mode="json")
    return {"explore": float(decider.explore), "coding": coding, "components": components}


def _restore(described: Mapping[str, Any], prefix: str, arrays: Mapping[str, Column]) -> Decider:
    coding, components = Coding.model_validate(described["coding"]), list[Component]()
    for place, entry in enumerate(described["components"]):
        if "scorer_of" in entry:
            scorer = components[entry["scorer_of"]].scorer
        else:
            scorer = restore(entry, f"{prefix}{place}/", arrays, coding)
        offsets = None
        if "offsets" in entry:
            offsets = restore(entry["offsets"], f"{prefix}{place}.offsets/", arrays, coding)
        components.append(Component(scorer, float(entry["share"]), bool(entry["sample"]), offsets))
    return Decider(coding, tuple(components), float(described["explore"]))
