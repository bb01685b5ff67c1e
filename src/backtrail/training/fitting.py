"""Training one named algorithm, from logs to a policy."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from backtrail.algorithms import Algorithm
from backtrail.logs import Logs
from backtrail.models import EncoderConfig
from backtrail.policy import Policy
from backtrail.replay.groups import find_groups
from backtrail.replay.samplers import Sampler
from backtrail.replay.transforms import Transforms
from backtrail.spec import OptionError, TrainOptions, spell, warn
from backtrail.training.checkpoints import check_same_run, read_checkpoint
from backtrail.training.continuing import with_absent_parts
from backtrail.training.data import TrainingData
from backtrail.training.description import describe
from backtrail.training.driver import Callback, Driver
from backtrail.training.loop import Learning
from backtrail.training.monitor import Monitor
from backtrail.training.parallel import ProcessGroup
from backtrail.training.run import Run
from backtrail.training.settings import default_updates, resolve_settings
from backtrail.training.setup import PolicySetup, set_up
from backtrail.training.statistics import LogStatistics

_DECIDING_OPTIONS = ("batch_size", "gamma", "n_step", "seed", "sequence_length", "policy_of")


def fit(
    logs: Logs,
    options: TrainOptions,
    *,
    start: Policy | None = None,
    workspace: Path | None = None,
    resume: bool | Policy = False,
    algorithm: Algorithm | None = None,
    encoder: EncoderConfig | None = None,
    sampler: Sampler | None = None,
    transforms: Any = (),
    callbacks: Sequence[Callback] = (),
    progress: bool = False,
    processes: ProcessGroup | None = None,
    team: ProcessGroup | None = None,
) -> Policy:
    """Train for `options.updates` more updates than `start` has had.

    `resume` takes up the checkpoint in `workspace`, if there is one. It may also be the policy of
    the same run finished earlier, which then goes on to the larger number of updates.
    """
    began, processes = time.perf_counter(), processes or team or ProcessGroup.local(options.devices)
    if options.batch_size % processes.devices:
        raise OptionError(
            f"The batch size must be a multiple of the {processes.devices} devices or workers."
        )
    groups = find_groups(logs, _policy_of(options, logs, start))
    settings = {
        n: resolve_settings(options, g.spec.actions, algorithm, sampler) for n, g in groups.items()
    }
    transforms = transforms if isinstance(transforms, Transforms) else Transforms(transforms)
    data = TrainingData(logs, options, next(iter(settings.values())).common, transforms, processes)
    statistics = data.statistics(groups, options.gamma)
    setups = {
        name: set_up(
            name,
            group,
            statistics[name],
            options,
            settings[name],
            encoder,
            start,
            processes.devices,
        )
        for name, group in groups.items()
    }

    identities = np.unique(np.concatenate([i for s in statistics.values() for i in s.identities]))
    first_step = int(start.training.get("global_step", 0)) if start else 0
    run = Run(
        setups=setups,
        options=options,
        read_options=logs.options,
        processes=processes,
        rows=logs.rows,
        trained_on=np.union1d(identities, start.trained_on) if start else identities,
        identity=_identity(setups, options, identities, logs.rows, start)
        | {"updates per block": data.updates_per_block},
        first_step=first_step,
        last_step=first_step + _updates(options, setups, statistics),
        step=first_step,
        learning={
            n: processes.replicate(Learning(p.state, p.average, ())) for n, p in setups.items()
        },
    )
    leads = processes.rank == 0
    if resume:
        _resume(run, workspace, resume)
    title = run.identity["algorithm"]
    monitor = Monitor(
        title, run.first_step, run.last_step, progress and leads, workspace if leads else None
    )
    with closing(monitor):
        monitor.say(describe(setups))
        if run.step > run.first_step:
            monitor.say(f"Resuming after {run.step - run.first_step:,} updates.")
        after_rows = min(sum(log.after_rows for log in statistics.values()), data.max_rows)
        slots = data.max_rows + after_rows if data.streams or processes.size > 1 else 0
        Driver(run, data, slots, monitor, workspace, callbacks).train()
    _warn_of_runaway_values(run)
    run.seconds = time.perf_counter() - began
    policy = run.policy(with_learner=True)
    return with_absent_parts(policy, start) if start else policy


def _policy_of(options: TrainOptions, logs: Logs, start: Policy | None) -> dict[str, str]:
    """An agent that the earlier policy knew may be absent; any other is a typing mistake."""
    absent = start.policy_of.keys() - set(logs.agents) if start else set()
    asked = {spell(agent): str(name) for agent, name in options.policy_of.items()}
    return {agent: name for agent, name in asked.items() if agent not in absent}


def _updates(
    options: TrainOptions,
    setups: Mapping[str, PolicySetup],
    statistics: Mapping[str, LogStatistics],
) -> int:
    if options.updates is not None:
        return options.updates
    return max(
        default_updates(
            statistics[name].rows,
            statistics[name].horizon if setup.program.layout.bootstraps and setup.n_step else 1,
            setup.task.encoder.recurrent,
        )
        for name, setup in setups.items()
    )


def _identity(
    setups: Mapping[str, PolicySetup],
    options: TrainOptions,
    episodes: Any,
    rows: int,
    start: Policy | None,
) -> dict[str, Any]:
    """Flat, so that a later release can add entries and still resume this one's checkpoints."""
    first = next(iter(setups.values()))
    settings, codings = first.settings, [setup.coding for setup in setups.values()]
    # Rounded, since the last digits of a sum differ from machine to machine.
    scalers = [f"{x:.4g}" for c in codings for x in (c.value_offset, c.reward_scale, *c.scale)]
    return {
        "logs": [rows, hashlib.sha256(episodes.tobytes() + " ".join(scalers).encode()).hexdigest()],
        "algorithm": settings.algorithm.name,
        "earlier policy": start.version if start else None,
        **{name: getattr(options, name) for name in _DECIDING_OPTIONS},
        **settings.algorithm.model_dump(mode="json"),
        "sampler": type(settings.sampler).__name__,
        **{
            f"sampler.{key}": value
            for key, value in settings.sampler.model_dump(mode="json").items()
        },
        **settings.common.model_dump(mode="json"),
        **first.task.layers.model_dump(mode="json"),
        **first.task.encoder.inputs.model_dump(mode="json"),
        "encoder": first.task.encoder.kind,
    }


def _resume(run: Run, workspace: Path | None, finished: bool | Policy) -> None:
    saved: Any = read_checkpoint(workspace) if workspace else None
    if saved is None and isinstance(finished, Policy) and finished.learner is not None:
        saved, workspace = (finished.learner.info, finished.learner.arrays), None
    if saved is not None:
        check_same_run(saved[0]["run"], run.identity, workspace or "that policy")
        run.restore(*saved)


def _warn_of_runaway_values(run: Run) -> None:
    latest = run.curves[-1] if run.curves else {}
    for name, setup in run.setups.items():
        q, limit = latest.get("q", latest.get(f"{name}/q")), max(map(abs, setup.values))
        value = 0 if q is None else q * setup.coding.reward_scale + setup.coding.value_offset
        if abs(value) > 1.2 * limit > 0:
            warn(
                f"Learned values average {value:.3g}, but the logged rewards cannot add up to more "
                f"than {limit:.3g}. Try a lower learning rate, or a more cautious algorithm."
            )
