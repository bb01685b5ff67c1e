"""Training one named algorithm, from logs to a policy."""

import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from backtrail.algorithms import Algorithm
from backtrail.logs import Logs
from backtrail.models import EncoderConfig
from backtrail.policy import Policy
from backtrail.replay.groups import find_groups
from backtrail.replay.samplers import Sampler
from backtrail.replay.transforms import Transforms
from backtrail.spec import Actions, OptionError, TrainOptions, spell, warn
from backtrail.training.checkpoints import Snapshot, check_same_run, read_checkpoint
from backtrail.training.continuing import stored_blueprint, with_absent_parts
from backtrail.training.data import TrainingData
from backtrail.training.description import describe
from backtrail.training.driver import Driver
from backtrail.training.loop import Learning
from backtrail.training.monitor import Callback, Monitor
from backtrail.training.parallel import ProcessGroup
from backtrail.training.run import Run
from backtrail.training.settings import Settings, resolve_settings
from backtrail.training.setup import PolicySetup, set_up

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
) -> Policy:
    """Train for `options.updates` more updates than `start` has had.

    `resume` takes up the checkpoint in `workspace`, if there is one. It may also be the policy of
    the same run finished earlier, which then goes on to the larger number of updates.
    """
    began, processes = time.perf_counter(), processes or ProcessGroup.local(options.devices)
    if options.batch_size % processes.devices:
        raise OptionError(
            f"The batch size must be a multiple of the {processes.devices} devices or workers."
        )
    leads, saved = processes.rank == 0, _saved(workspace, resume)
    # Whatever the user's own JAX code needs, networks and their counters have 32 bits.
    with jax.enable_x64(False):
        resolve = partial(
            resolve_settings, options, algorithm=algorithm, sampler=sampler, encoder=encoder
        )
        run, data = begin_run(logs, options, resolve, start, processes, transforms, saved)
        if saved is not None:
            check_same_run(saved[0]["run"], run.identity, workspace or "that policy")
            run.restore(*saved)
        title, shown = run.identity["algorithm"], progress and leads
        monitor = Monitor(title, run.first_step, run.last_step, shown, workspace if leads else None)
        with closing(monitor):
            monitor.say(describe(run.setups))
            if run.step > run.first_step:
                monitor.say(f"Resuming after {run.step - run.first_step:,} updates.")
            if run.step < run.last_step and not run.stopped_early:
                Driver(run, data, monitor, workspace, callbacks).train()
        _warn_of_runaway_values(run)
        run.seconds = time.perf_counter() - began
        policy = run.finish()
    if (kept := policy.training["kept_updates"]) < policy.training["updates"]:
        measure = "rollouts" if options.env else "held-out loss"
        monitor.say(f"Kept the policy after {kept:,} updates, which had the best {measure}.")
    return with_absent_parts(policy, start) if start else policy


def begin_run(
    logs: Logs,
    options: TrainOptions,
    resolve: Callable[[Actions], Settings],
    start: Policy | None,
    processes: ProcessGroup,
    transforms: Any = (),
    saved: Snapshot | None = None,
) -> tuple[Run, TrainingData]:
    """A run before its first update. It takes the defaults of the `saved` one, but not its state."""
    groups = find_groups(logs, _policy_of(options, logs, start))
    settings = {name: resolve(group.spec.actions) for name, group in groups.items()}
    transforms = transforms if isinstance(transforms, Transforms) else Transforms(transforms)
    data = TrainingData(logs, options, next(iter(settings.values())).common, transforms, processes)
    setups = {}
    for name, log in data.statistics(groups, options.gamma).items():
        known = saved is not None and name in saved[0].get("policies", ())
        resumed = stored_blueprint(saved[0], name) if saved and known else None
        setups[name] = set_up(
            name, groups[name], log, options, settings[name], start, resumed, processes.devices
        )
    episodes = np.unique(np.concatenate([i for s in setups.values() for i in s.log.identities]))
    first_step = int(start.training.get("global_step", 0)) if start else 0
    learning = {name: Learning(s.model.state, s.model.average, ()) for name, s in setups.items()}
    return Run(
        setups=setups,
        options=options,
        read_options=logs.options,
        processes=processes,
        rows=logs.rows,
        trained_on=np.union1d(episodes, start.trained_on) if start else episodes,
        identity=_identity(setups, options, episodes, logs.rows, start)
        | {"updates per block": data.updates_per_block},
        first_step=first_step,
        last_step=first_step + max(setup.updates for setup in setups.values()),
        step=first_step,
        learning=processes.replicate(learning),
    ), data


def _policy_of(options: TrainOptions, logs: Logs, start: Policy | None) -> dict[str, str]:
    """An agent that the earlier policy knew may be absent; any other is a typing mistake."""
    absent = start.policy_of.keys() - set(logs.agents) if start else set()
    asked = {spell(agent): str(name) for agent, name in options.policy_of.items()}
    return {agent: name for agent, name in asked.items() if agent not in absent}


def _identity(
    setups: Mapping[str, PolicySetup],
    options: TrainOptions,
    episodes: Any,
    rows: int,
    start: Policy | None,
) -> dict[str, Any]:
    """Flat, so that a later release can add entries and still resume this one's checkpoints."""
    first = next(iter(setups.values()))
    settings, codings = first.settings, [setup.model.coding for setup in setups.values()]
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
        **settings.optimiser.model_dump(mode="json"),
        **first.model.task.layers.model_dump(mode="json"),
        **first.model.task.encoder.inputs.model_dump(mode="json"),
        "encoder": first.model.task.encoder.kind,
    }


def _saved(workspace: Path | None, resume: bool | Policy) -> Snapshot | None:
    """The checkpoint, or else the state of the run's finished policy."""
    saved = read_checkpoint(workspace) if resume and workspace else None
    if saved is None and isinstance(resume, Policy) and resume.learner is not None:
        info = dict(resume.learner.info)
        return (info, dict(resume.learner.arrays)) if "run" in info else None
    return saved


def _warn_of_runaway_values(run: Run) -> None:
    latest = run.curves[-1] if run.curves else {}
    for name, setup in run.setups.items():
        q, coding = latest.get(run.label(name, "q")), setup.model.coding
        value = 0 if q is None else q * coding.reward_scale + coding.value_offset
        limit = max(map(abs, setup.log.values))
        if abs(value) > 1.2 * limit > 0:
            warn(
                f"Learned values average {value:.3g}, but the logged rewards cannot add up to more "
                f"than {limit:.3g}. Try a lower learning rate, or a more cautious algorithm."
            )
