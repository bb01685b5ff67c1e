"""The four steps of every run: ingest, train, evaluate and promote."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from backtrail.learners.registry import learner_names
from backtrail.pipeline import evaluate_step, learning, train_step, window
from backtrail.pipeline.config import Config
from backtrail.pipeline.history import discard, share_held_out
from backtrail.pipeline.ingest import Ingest
from backtrail.pipeline.layout import CLONE, CONFIG, policy_folder, work_folder
from backtrail.pipeline.live import read_promotions, whole_policy
from backtrail.pipeline.promotion import promote_step
from backtrail.pipeline.sources import Fetch
from backtrail.pipeline.steps import Need, Skip, Step, StepContext
from backtrail.spec import BacktrailError, ContinuousActions, DiscreteActions, OptionError, suggest


class BuiltInSteps:
    def __init__(
        self,
        project: Path,
        config: Config,
        fetch: Fetch | None,
        objects: Mapping[str, Any],
        progress: bool,
    ) -> None:
        self.project, self.config, self.objects = project, config, objects
        options = config.training
        if own := objects.get("algorithm") or objects.get("learner"):
            name = getattr(own, "name", None) or getattr(own, "__name__", "learner")
            options = options.replace(algorithm=name)
        else:
            _check_algorithm(options.algorithm, project)
        config.limits()  # A mistyped one shows at once.
        self.ingest = Ingest(project, config, fetch)
        self.windows = window.Windows(project, config, has_own_encoder="encoder" in objects)
        self.held_out = share_held_out(project, config.promotion)
        self.train = train_step.TrainStep(
            project, config, options, objects, self.windows, self.held_out, progress
        )

    def steps(self) -> list[Step]:
        promote = partial(
            promote_step, promotion=self.config.promotion, freeze_clone=self.freeze_clone
        )
        return [
            Step("ingest", self.ingest),
            Step("train", self.train, ["ingest"], train_step.STATE),
            Step("evaluate", self.evaluate, ["ingest", "train"], evaluate_step.STATE),
            Step("promote", promote, ["ingest", "train", Need("evaluate", required=False)]),
        ]

    def evaluate(self, context: StepContext) -> dict[str, Any]:
        if (policy := whole_policy(self.project, context.run)) is None:
            raise Skip("Its policy is damaged.")
        logs = self.windows.of(context, policy)
        return evaluate_step.evaluate_step(context, self.config, logs, policy, self.held_out)

    def freeze_clone(self, context: StepContext, will_promote: bool) -> list[str]:
        """Keep a clone of the logger from before any policy was live. Gives warnings."""
        ever = read_promotions(self.project).ever
        last_period = min(set(ever) - {CLONE}, default=context.run)
        is_due = (will_promote and not ever) or whole_policy(self.project, CLONE) is None
        if not (
            is_due
            and self.config.is_watched
            and (policy := whole_policy(self.project, context.run))
        ):
            return []
        logs = self.windows.of(context, policy).select(partial(window.ended_by, last_period))
        if not logs.episodes:
            return []
        workspace = work_folder(self.project, context.run) / "clone"
        try:
            with window.silenced():
                clone = learning.clone(logs, self.config.training, workspace, self.objects)
        except BacktrailError as error:
            return [f"No model of the logging policy could be fitted to compare with: {error}"]
        if (folder := policy_folder(self.project, CLONE)).exists():
            discard(folder)
        clone.replace(read_options=policy.read_options).save(folder)
        return []


def _check_algorithm(name: str, project: Path) -> None:
    """A mistyped name should show at once, not on the first day with enough rows."""
    if name in (known := ["auto", *learner_names()]):
        return
    from backtrail.algorithms.registry import suitable

    kinds = DiscreteActions(labels=()), ContinuousActions(low=(), high=())
    known += [found for kind in kinds for found in suitable(kind)]
    if name not in known:
        hint = suggest(name, known, "algorithms")
        raise OptionError(f"{project / CONFIG}: [training]: there is no algorithm {name!r}. {hint}")
