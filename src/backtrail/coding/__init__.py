"""Raw features and actions to model inputs and back: vocabularies and scalers."""

from backtrail.coding.coding import ACTION, CATEGORIES, IMAGE, NUMBERS, REWARD, Coding
from backtrail.coding.fitting import Statistics, coding_of, fit_coding

__all__ = [
    "ACTION",
    "CATEGORIES",
    "IMAGE",
    "NUMBERS",
    "REWARD",
    "Coding",
    "Statistics",
    "coding_of",
    "fit_coding",
]
