"""Training one update at a time, inside a loop of the user's own."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from backtrail.algorithms import Algorithm, Report
from backtrail.episodes import End, Episodes
from backtrail.logs import Logs
from backtrail.policy import Policy, load
from backtrail.replay.observations import features_of
from backtrail.replay.sources import HasLogs
from backtrail.spec import DiscreteActions, LogError, LogSpec, OptionError, RunError, TrainOptions
from backtrail.storage import AnyPath
from backtrail.training.continuing import blueprint_of
from backtrail.training.fitting import begin_run
from backtrail.training.loop import StepRange, update_once
from backtrail.training.parallel import ProcessGroup
from backtrail.training.settings import resolve_settings

_NEEDED = ("obs", "action", "reward", "next_obs", "discount")


class Trainer:
    """A network learner that takes one gradient step for each batch that it is given.

    Args:
        logs: They fix the features, the actions and their scales.
        algorithm: A network algorithm, or its name. By default, that of `start`.
        start: A policy or its path to go on from, with its critics and optimiser.
        **options: Those of `train`. `updates` is only the length of a learning rate's schedule.

    Example:
        ```python
        import backtrail as bt

        logs = bt.read("decisions.csv", episode="user", time="sent_at", action="offer",
        reward="spend")
        trainer = bt.Trainer(logs, algorithm="bc", hidden=[16])
        for batch in bt.batches(logs, epochs=1):
            report = trainer.update(batch)
        print(report.metrics, trainer.policy())
        ```
    """

    def __init__(
        self,
        logs: Logs | HasLogs,
        *,
        algorithm: str | Algorithm | None = None,
        start: Policy | AnyPath | None = None,
        **options: Any,
    ) -> None:
        logs = logs.logs() if isinstance(logs, HasLogs) else logs
        if not isinstance(logs, Logs):
            raise OptionError(f"Give what backtrail.read returns, not {type(logs).__name__}.")
        earlier = start if start is None or isinstance(start, Policy) else load(start)
        if earlier is not None:
            options = {"gamma": earlier.gamma} | options
            blueprint = blueprint_of(earlier, next(iter(earlier.subpolicies)))
            algorithm = algorithm or (blueprint.algorithm if blueprint else None)
        if algorithm is None or algorithm == "auto":
            raise OptionError("Name an algorithm, such as algorithm='iql', or a network as start=.")
        own, name = (None, algorithm) if isinstance(algorithm, str) else (algorithm, algorithm.name)
        parsed = TrainOptions.parse(options | {"algorithm": name})
        resolve = partial(resolve_settings, parsed, algorithm=own)
        with jax.enable_x64(False):
            self._run, _ = begin_run(logs, parsed, resolve, earlier, ProcessGroup())
        (self._name, setup), *others = self._run.setups.items()
        encoder = setup.model.task.encoder
        if others or encoder.recurrent or any(view.before for view in encoder.views.values()):
            raise OptionError(
                "A Trainer updates one policy without memory. For others, call "
                "train(batch, start=policy, updates=N) on each of the collector's batches."
            )
        # A batch has its discounts worked out, and its rows may have a future that the logs lack.
        layout = replace(setup.program.layout, bootstraps=setup.settings.algorithm.bootstraps)
        self._setup = replace(
            setup,
            options=parsed.replace(gamma=1, n_step=1),
            program=replace(setup.program, layout=layout),
        )
        self._spec = logs.spec

    def update(self, batch: Mapping[str, Any]) -> Report:
        """Learn from one batch.

        Gives the `metrics`, and each row's `errors`, which a prioritised sampler wants reported.

        Args:
            batch: A batch of rows from `batches` or from a `ReplayBuffer`.
        """
        run, setup = self._run, self._setup
        episodes = _transitions(batch, self._spec)
        table = setup.table(episodes, slots=2 * episodes.rows, round_up=False)
        weights = np.asarray(batch.get("weight", np.ones(episodes.rows)), np.float32)
        steps = StepRange(*map(np.int32, (run.step, 1, run.first_step, run.last_step)))
        seed, before = np.uint32(run.options.seed), run.learning[self._name]
        with jax.enable_x64(False):
            after, report = update_once(
                setup.program, setup.traced, before, table, weights, seed, steps
            )
        metrics: dict[str, Any] = {name: float(value) for name, value in report.metrics.items()}
        if not np.isfinite(list(metrics.values())).all():
            raise RunError(
                "The loss is NaN or infinite, so this update was not made. Check the batch, or try "
                "a lower learning rate."
            )
        run.learning, run.step = {self._name: after}, run.step + 1
        errors: Any = np.asarray(report.errors)
        return Report(metrics, errors)

    def policy(self) -> Policy:
        """As it is now. It acts, saves and exports as any other, and training can go on from it."""
        return self._run.policy(with_learner=True)


def _transitions(batch: Mapping[str, Any], spec: LogSpec) -> Episodes:
    """Each row as an episode of one step."""
    if not isinstance(batch, Mapping) or not batch.keys() >= set(_NEEDED):
        raise OptionError(
            f"A batch is a dict with {', '.join(_NEEDED)}. Add a collector's batch to a "
            "ReplayBuffer, and update on its samples."
        )
    reward, discount = np.asarray(batch["reward"], float), np.asarray(batch["discount"], float)
    if reward.ndim != 1:
        raise OptionError("A Trainer takes batches of rows, and not of sequences.")
    rows, action = np.arange(len(reward)), np.asarray(batch["action"])
    if not isinstance(spec.actions, DiscreteActions):
        action = action.reshape(len(rows), spec.actions.size)
    elif not np.isin(action, np.arange(spec.actions.size)).all():
        raise LogError(f"A batch's actions are positions among the labels {spec.actions.labels}.")
    return Episodes(
        spec=spec,
        offsets=np.arange(len(rows) + 1),
        features=features_of(batch["obs"], spec.features),
        action=action,
        reward=reward,
        observed=batch.get("has_target"),
        discount=discount,
        allowed=batch.get("allowed"),
        extras={name: values for name, values in batch.items() if name not in _NEEDED},
        ends=np.where(discount == 0, End.TERMINATED, End.OPEN).astype(np.int8),
        key_hash=rows.astype(np.uint64),
        identity=rows.astype(np.uint64),
        after_rows=rows,
        after=features_of(batch["next_obs"], spec.features),
        after_allowed=batch.get("next_allowed"),
    )
