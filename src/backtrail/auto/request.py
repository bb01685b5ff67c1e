"""One call of `auto`: what it was given, and how long it may take."""

import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backtrail.evaluation.fitted_q import Executor
from backtrail.logs import Logs
from backtrail.policy import Policy
from backtrail.spec import TrainOptions, parse_duration


@dataclass(frozen=True, eq=False)
class TrainingRequest:
    logs: Logs
    options: TrainOptions
    start: Policy | None = None
    workspace: Path | None = None
    resume: bool | Policy = False
    progress: bool = False
    objects: Mapping[str, Any] = field(default_factory=dict)
    """The keywords of `train` that no file can hold, such as callbacks."""
    executor: Executor | None = None
    stages: bool = True
    """Whether the policy is to be judged on these same logs."""
    began: float = field(default_factory=time.time)

    def seconds(self, share: float) -> float | None:
        """That share of the budget."""
        budget = self.options.budget
        return None if budget is None else share * parse_duration(budget)

    def deadline(self, share: float) -> float | None:
        """When that share of the budget will be spent, on the wall clock."""
        seconds = self.seconds(share)
        return None if seconds is None else self.began + seconds

    def say(self, text: str) -> None:
        if self.progress:
            print(text, file=sys.stderr, flush=True)
