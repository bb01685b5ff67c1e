"""A run in progress: its state, and how that becomes a checkpoint or a policy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from backtrail.episodes import Column
from backtrail.models import weights_of, with_weights
from backtrail.models.model import count_parameters
from backtrail.policy import Component, Decider, Learner, Policy
from backtrail.spec import ReadOptions, TrainOptions
from backtrail.spec.plain import plain
from backtrail.training.checkpoints import write_checkpoint
from backtrail.training.continuing import LEARNER_VERSION, part_of, stored_state
from backtrail.training.loop import Learning
from backtrail.training.parallel import ProcessGroup
from backtrail.training.setup import PolicySetup

_MOST_CURVE_POINTS = 200


@dataclass
class Run:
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
    curves: list[dict[str, float]] = field(default_factory=list)
    """The metrics at each report, with its `step`."""
    seconds: float = 0.0
    updates_per_second: float = 0.0
    stored_sampling: Mapping[str, Column] = field(default_factory=dict)

    def restore(self, info: Mapping[str, Any], arrays: Mapping[str, Column]) -> None:
        self.last_step += info["first_step"] - self.first_step
        self.first_step, self.step, self.curves = (
            info["first_step"],
            info["step"],
            list(info["curves"]),
        )
        self.stored_sampling = {key: a for key, a in arrays.items() if "/sampling/" in key}
        for name, setup in self.setups.items():
            state = with_weights(setup.state, stored_state(arrays, f"{name}/state/", setup.state))
            average = with_weights(setup.average, part_of(arrays, f"{name}/average/"))
            self.learning[name] = self.processes.replicate(Learning(state, average, ()))

    def begin_block(self, name: str, slots: int, count: int) -> None:
        """Give the sampler a fresh state, or the stored one if the run resumes within this block."""
        fresh = self.setups[name].settings.sampler.init(slots, count)
        first = self.processes.rank * self.processes.own_devices
        states = []
        for device in range(first, first + self.processes.own_devices):
            stored = part_of(self.stored_sampling, f"{name}/sampling/{device}/")
            states.append(with_weights(fresh, stored) if stored else fresh)
        self.learning[name] = self.learning[name]._replace(sampling=self.processes.spread(states))

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Column]]:
        """What a checkpoint and a policy's learner state both hold. Every worker must call it."""
        arrays: dict[str, Column] = {}
        for name, learning in self.learning.items():
            state, average = self.processes.fetch(learning[:2])
            parts = {"state": state, "average": average}
            parts |= {
                f"sampling/{i}": s for i, s in enumerate(self.processes.collect(learning.sampling))
            }
            for part, tree in parts.items():
                arrays |= {f"{name}/{part}/{key}": a for key, a in weights_of(tree).items()}
        info = {
            "run": self.identity,
            "first_step": self.first_step,
            "step": self.step,
            "curves": self.curves,
            "policies": {
                name: p.blueprint.model_dump(mode="json") for name, p in self.setups.items()
            },
        }
        return plain(info), arrays

    def checkpoint(self, workspace: Path) -> None:
        info, arrays = self.snapshot()
        if self.processes.rank == 0:
            write_checkpoint(workspace, info, arrays)

    def policy(self, with_learner: bool = False) -> Policy:
        options, deciders, learner = self.options, {}, None
        for name, setup in self.setups.items():
            actor = self.processes.fetch(self.learning[name].average)
            component = Component(actor.config, actor, sample=options.sample)
            deciders[name] = Decider(setup.coding, (component,), options.explore)
        if with_learner:
            info, arrays = self.snapshot()
            learner = Learner(info | {"version": LEARNER_VERSION}, arrays)
        policy_of = {a: name for name, p in self.setups.items() for a in p.group.agents or ()}
        return Policy(
            deciders,
            policy_of,
            self.read_options,
            options.gamma,
            self.trained_on,
            self._record(),
            learner,
        )

    def _record(self) -> dict[str, Any]:
        points = self.curves[:: -(1 + len(self.curves) // _MOST_CURVE_POINTS)][::-1]
        names = dict.fromkeys(name for point in points for name in point)
        record: dict[str, Any] = plain(
            {
                "algorithm": self.identity["algorithm"],
                "rows": self.rows,
                "updates": self.step - self.first_step,
                "global_step": self.step,
                "seconds": self.seconds,
                "updates_per_second": self.updates_per_second,
                "options": self.options.model_dump(mode="json", exclude_unset=True),
                "curves": {name: [point.get(name, np.nan) for point in points] for name in names},
                "parameters": {
                    name: count_parameters(setup.average)._asdict()
                    for name, setup in self.setups.items()
                },
            }
        )
        return record
