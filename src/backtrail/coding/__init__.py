"""Raw features and actions to model inputs and back: vocabularies and scalers."""

from backtrail.coding.catalogue import KNOWN, Catalogue
from backtrail.coding.coding import ACTION, REWARD, Coding
from backtrail.coding.features import (
    CATEGORIES,
    CLIP,
    FIRST_CATEGORY,
    IMAGE,
    MISSING,
    NUMBERS,
    UNKNOWN,
    Counts,
    FeatureCoding,
)
from backtrail.coding.fitting import Statistics, coding_of, fit_coding, with_catalogue

__all__ = [
    "ACTION",
    "CATEGORIES",
    "CLIP",
    "FIRST_CATEGORY",
    "IMAGE",
    "KNOWN",
    "MISSING",
    "NUMBERS",
    "REWARD",
    "UNKNOWN",
    "Catalogue",
    "Coding",
    "Counts",
    "FeatureCoding",
    "Statistics",
    "coding_of",
    "fit_coding",
    "with_catalogue",
]
