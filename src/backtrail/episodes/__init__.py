"""The columnar episode store, and the views over it."""

from backtrail.episodes.action_table import ActionTable
from backtrail.episodes.allowed import Allowed, AllowedSets
from backtrail.episodes.relabel import extend_actions, used_spec, with_actions
from backtrail.episodes.store import Column, Columns, End, Episodes, EpisodeSource, concatenate
from backtrail.episodes.targets import (
    Transitions,
    discounted_sums,
    returns_to_go,
    step_discounts,
    transitions,
)
from backtrail.episodes.views import View, gather

__all__ = [
    "ActionTable",
    "Allowed",
    "AllowedSets",
    "Column",
    "Columns",
    "End",
    "EpisodeSource",
    "Episodes",
    "Transitions",
    "View",
    "concatenate",
    "discounted_sums",
    "extend_actions",
    "gather",
    "returns_to_go",
    "step_discounts",
    "transitions",
    "used_spec",
    "with_actions",
]
