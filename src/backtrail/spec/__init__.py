"""What features, actions and options look like, and the errors for those that do not."""

from backtrail.spec.base import Frozen, check_version
from backtrail.spec.errors import (
    BacktrailError,
    BacktrailWarning,
    LogError,
    OptionError,
    PolicyError,
    RunError,
    import_extra,
    suggest,
    warn,
)
from backtrail.spec.read_options import ReadOptions
from backtrail.spec.spaces import (
    Actions,
    CompositeActions,
    ContinuousActions,
    DiscreteActions,
    Feature,
    Label,
    LogSpec,
    spell,
)
from backtrail.spec.train_options import TrainOptions
from backtrail.spec.units import parse_duration, parse_size
from backtrail.spec.user_modules import import_modules

__all__ = [
    "Actions",
    "BacktrailError",
    "BacktrailWarning",
    "CompositeActions",
    "ContinuousActions",
    "DiscreteActions",
    "Feature",
    "Frozen",
    "Label",
    "LogError",
    "LogSpec",
    "OptionError",
    "PolicyError",
    "ReadOptions",
    "RunError",
    "TrainOptions",
    "check_version",
    "import_extra",
    "import_modules",
    "parse_duration",
    "parse_size",
    "spell",
    "suggest",
    "warn",
]
