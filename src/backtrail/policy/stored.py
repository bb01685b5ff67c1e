"""Subpolicies as JSON and named arrays, and back."""

from collections.abc import Mapping
from typing import Any

from backtrail.coding import Catalogue, Coding
from backtrail.episodes import Column
from backtrail.policy.scorer import below, restore, store
from backtrail.policy.subpolicy import Component, Subpolicy


def store_subpolicies(
    subpolicies: Mapping[str, Subpolicy], arrays: dict[str, Column], prefix: str = ""
) -> dict[str, Any]:
    """Their description. Their arrays go into `arrays`."""
    return {name: _store(own, f"{prefix}{name}/", arrays) for name, own in subpolicies.items()}


def restore_subpolicies(
    described: Mapping[str, Any], arrays: Mapping[str, Column]
) -> dict[str, Subpolicy]:
    return {name: _restore(own, f"{name}/", arrays) for name, own in described.items()}


def _store(subpolicy: Subpolicy, prefix: str, arrays: dict[str, Column]) -> dict[str, Any]:
    components = []
    for place, component in enumerate(subpolicy.components):
        entry: dict[str, Any] = {"share": float(component.share), "sample": component.sample}
        first = [other.scorer is component.scorer for other in subpolicy.components].index(True)
        if first < place:
            entry["scorer_of"] = first
        else:
            entry |= store(component.scorer, f"{prefix}{place}/", arrays)
        if component.offsets is not None:
            entry["offsets"] = store(component.offsets, f"{prefix}{place}.offsets/", arrays)
        components.append(entry)
    coding = subpolicy.coding.model_dump(mode="json")
    described = {"explore": float(subpolicy.explore), "coding": coding, "components": components}
    if (catalogue := subpolicy.coding.catalogue) is not None:
        described["catalogue"], own = catalogue.stored()
        arrays |= {f"{prefix}catalogue/{name}": values for name, values in own.items()}
    return described


def _restore(described: Mapping[str, Any], prefix: str, arrays: Mapping[str, Column]) -> Subpolicy:
    coding, components = Coding.model_validate(described["coding"]), list[Component]()
    if "catalogue" in described:
        own, labels = below(f"{prefix}catalogue/", arrays), getattr(coding.actions, "labels", ())
        catalogue = Catalogue.restore(described["catalogue"], own, labels)
        coding = coding.model_copy(update={"catalogue": catalogue})
    trained = coding.as_trained()
    for place, entry in enumerate(described["components"]):
        if "scorer_of" in entry:
            scorer = components[entry["scorer_of"]].scorer
        else:
            scorer = restore(entry, f"{prefix}{place}/", arrays, trained)
        offsets = None
        if "offsets" in entry:
            offsets = restore(entry["offsets"], f"{prefix}{place}.offsets/", arrays, trained)
        components.append(Component(scorer, float(entry["share"]), bool(entry["sample"]), offsets))
    return Subpolicy(coding, tuple(components), float(described["explore"]))
