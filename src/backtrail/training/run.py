"""A run in progress: its state, and how that becomes a checkpoint or a policy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from backtrail.episodes import Column
from backtrail.models import weights_of, with_weights
from backtrail.models.model import count_parameters
from backtrail.policy import Component, LearnerState, Policy, Subpolicy
from backtrail.policy.network import Network
from backtrail.spec import ReadOptions, TrainOptions
from backtrail.spec.plain import plain
from backtrail.training.checkpoints import Snapshot, write_checkpoint
from backtrail.training.continuing import LEARNER_VERSION, part_of, stored_state
from backtrail.training.loop import Learning
from backtrail.training.parallel import ProcessGroup
from backtrail.training.setup import PolicySetup

_MOST_CURVE_POINTS = 200


class Kept(NamedTuple):
    """The best state so far."""

    loss: float
    """On held-out rows, or the negative of a return."""
    step: int
    learning: Learning


@dataclass
class Run:
    """Its lists and dicts are replaced and never changed, so that a shallow copy is a snapshot."""

    setups: Mapping[str, PolicySetup]
    options: TrainOptions
    read_options: ReadOptions
    processes: ProcessGroup
    rows: int
    trained_on: Column
    identity: Mapping[str, Any]
    """What must be the same for a checkpoint to belong to this run."""
    first_step: int
    last_step: int
    step: int
    learning: dict[str, Learning]
    kept: dict[str, Kept] = field(default_factory=dict)
    stopped_early: bool = False
    curves: list[dict[str, float]] = field(default_factory=list)
    """The metrics at each report, with its `step`."""
    seconds: float = 0.0
    updates_per_second: float = 0.0
    stored_sampling: Mapping[str, Column] = field(default_factory=dict)

    def label(self, policy: str, metric: str) -> str:
        return metric if len(self.setups) == 1 else f"{policy}/{metric}"

    def record(self, metrics: Mapping[str, float]) -> None:
        curves = self.curves
        if not curves or curves[-1]["step"] != self.step:
            curves = [*curves, {"step": self.step}]
        rounded = {name: float(f"{value:.4g}") for name, value in metrics.items()}
        self.curves = [*curves[:-1], curves[-1] | rounded]

    def restore(self, info: Mapping[str, Any], arrays: Mapping[str, Column]) -> None:
        def stored(name: str, prefix: str) -> Learning:
            model = self.setups[name].model
            state = with_weights(model.state, stored_state(arrays, f"{prefix}state/", model.state))
            average = with_weights(model.average, part_of(arrays, f"{prefix}average/"))
            return self.processes.replicate(Learning(state, average, ()))

        self.last_step += info["first_step"] - self.first_step
        self.first_step, self.step = info["first_step"], info["step"]
        self.curves = list(info["curves"])
        self.stored_sampling = {key: a for key, a in arrays.items() if "/sampling/" in key}
        self.learning = {name: stored(name, f"{name}/") for name in self.setups}
        if self.options.updates is not None and not self.options.env:
            return  # All the updates that are asked for count.
        self.stopped_early = info.get("stopped_early", False)
        for name, (loss, step) in info.get("kept", {}).items():
            # A finished run's state is the one that it kept.
            apart = part_of(arrays, f"{name}/kept/")
            self.kept[name] = Kept(
                loss, step, stored(name, f"{name}/kept/" if apart else f"{name}/")
            )

    def begin_block(self, name: str, slots: int, count: int) -> None:
        """Give the sampler a fresh state, or the stored one if the run resumes within this block."""
        fresh = self.setups[name].settings.sampler.init(slots, count)
        first = self.processes.rank * self.processes.own_devices
        states = []
        for device in range(first, first + self.processes.own_devices):
            stored = part_of(self.stored_sampling, f"{name}/sampling/{device}/")
            states.append(with_weights(fresh, stored) if stored else fresh)
        begun = self.learning[name]._replace(sampling=self.processes.spread(states))
        self.learning = self.learning | {name: begun}

    def checkpoint(self, workspace: Path) -> None:
        """Every worker must call it, as they must `finish`."""
        info, arrays = self._snapshot()
        arrays |= self._sampling()
        for name, kept in self.kept.items():
            arrays |= self._weights(f"{name}/kept/", kept.learning)
        if self.processes.rank == 0:
            write_checkpoint(workspace, info, arrays)

    def finish(self) -> Policy:
        """The policy of the best state, where states were compared, and else of the last."""
        sampling = self._sampling()
        self.learning = self.learning | {name: kept.learning for name, kept in self.kept.items()}
        info, arrays = self._snapshot()
        return self.policy().replace(learner=_learner_state(info, arrays | sampling))

    def policy(self, with_learner: bool = False) -> Policy:
        """As it is now. With the learner's state, training can continue from it."""
        options, subpolicies = self.options, {}
        for name, setup in self.setups.items():
            network = Network(self.processes.fetch(self.learning[name].average))
            component = Component(network, sample=options.sample)
            subpolicies[name] = Subpolicy(setup.model.coding, (component,), options.explore)
        return Policy(
            subpolicies,
            policy_of={a: name for name, s in self.setups.items() for a in s.group.agents or ()},
            read_options=self.read_options,
            gamma=options.gamma,
            trained_on=self.trained_on,
            training=self._summary(),
            learner=_learner_state(*self._snapshot()) if with_learner else None,
        )

    def _snapshot(self) -> Snapshot:
        """What a checkpoint and a policy's learner state both hold."""
        arrays: dict[str, Column] = {}
        for name, learning in self.learning.items():
            arrays |= self._weights(f"{name}/", learning)
        info = {
            "run": self.identity,
            "first_step": self.first_step,
            "step": self.step,
            "curves": self.curves,
            "kept": {name: [kept.loss, kept.step] for name, kept in self.kept.items()},
            "stopped_early": self.stopped_early,
            "policies": {n: s.blueprint.model_dump(mode="json") for n, s in self.setups.items()},
        }
        return plain(info), arrays

    def _weights(self, prefix: str, learning: Learning) -> dict[str, Column]:
        state, average = self.processes.fetch((learning.state, learning.average))
        return _prefixed(f"{prefix}state/", state) | _prefixed(f"{prefix}average/", average)

    def _sampling(self) -> dict[str, Column]:
        arrays: dict[str, Column] = {}
        for name, learning in self.learning.items():
            for device, state in enumerate(self.processes.collect(learning.sampling)):
                arrays |= _prefixed(f"{name}/sampling/{device}/", state)
        return arrays

    def _summary(self) -> dict[str, Any]:
        points = self.curves[:: -(1 + len(self.curves) // _MOST_CURVE_POINTS)][::-1]
        names = dict.fromkeys(name for point in points for name in point)
        kept_step = max((kept.step for kept in self.kept.values()), default=self.step)
        summary = {
            "algorithm": self.identity["algorithm"],
            "rows": self.rows,
            "updates": self.step - self.first_step,
            "kept_updates": kept_step - self.first_step,
            "global_step": self.step,
            "seconds": self.seconds,
            "updates_per_second": self.updates_per_second,
            "options": self.options.model_dump(mode="json", exclude_unset=True),
            "curves": {name: [point.get(name, np.nan) for point in points] for name in names},
            "parameters": {
                name: count_parameters(setup.model.average)._asdict()
                for name, setup in self.setups.items()
            },
        }
        return dict(plain(summary))


def _prefixed(prefix: str, tree: Any) -> dict[str, Column]:
    return {prefix + name: array for name, array in weights_of(tree).items()}


def _learner_state(info: Mapping[str, Any], arrays: Mapping[str, Column]) -> LearnerState:
    return LearnerState({**info, "version": LEARNER_VERSION}, arrays)
