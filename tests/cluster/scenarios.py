"""Checks that need a cluster. `test_cluster.py` runs this module where only loopback exists.

It reads names of scenarios on standard input, and answers each with a line of JSON.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import backtrail as bt
from backtrail import cluster
from backtrail.spec import LogError, OptionError, TrainOptions, import_modules, warn
from tests.cluster.two_nodes import ADDRESS, TwoNodes, eventually, processes

ROLES = {"episode": "user", "time": "step", "action": "offer", "reward": "spend"}
WORKER = "ray::RayTrainWorker"


def decisions(users=60):
    """Shuffled rows. One label and one category are each in a single episode."""
    generator = np.random.default_rng(0)
    user, step = np.divmod(generator.permutation(users * 4), 4)
    return pa.table(
        {
            "user": [f"u{number}" for number in user],
            "step": step,
            "x": generator.normal(size=len(user)),
            "plan": np.where(user == 7, "trial", generator.choice(["free", "paid"], len(user))),
            "offer": np.where(user == 9, "call", generator.choice(["mail", "push"], len(user))),
            "spend": generator.random(len(user)),
            "terminated": (step == 3) & (user % 3 > 0),
        }
    )


def write_files(table, folder, count=5):
    folder.mkdir()
    for number, rows in enumerate(np.array_split(np.arange(table.num_rows), count)):
        pq.write_table(table.take(rows), folder / f"{number}.parquet")
    return folder


def assert_same_episodes(found, expected):
    def ordered(logs):
        episodes = logs.load()
        episodes = episodes.take(np.argsort(episodes.identity))
        names = ("offsets", "features", "action", "reward", "time", "ends", "key", "key_hash")
        names += ("identity", "after_rows", "weight", "outcomes", "propensity", "minimise")
        return {name: getattr(episodes, name) for name in names}

    assert (found.spec, found.options) == (expected.spec, expected.options)
    np.testing.assert_equal(ordered(found), ordered(expected))


def command(*arguments):
    words = [sys.executable, "-m", "backtrail", *map(str, arguments)]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


class Scenarios:
    """In the order in which they run. One connection serves most, to spare starting workers."""

    def __init__(self, folder):
        self.folder = folder

    @cached_property
    def nodes(self):
        return TwoNodes(self.folder)

    @cached_property
    def ray(self):
        import ray

        self.nodes  # noqa: B018
        ray.init(ADDRESS, log_to_driver=False)
        return ray

    def connect(self, workers=2):
        self.ray  # noqa: B018
        return cluster.connect(ADDRESS, workers)

    def _wait_until_idle(self):
        actors = ("RayTrain", "TrainController", "PlacementGroup", "Coordinator", "TransformActor")
        eventually(lambda: not processes(tuple(f"ray::{name}" for name in actors)))
        eventually(lambda: self.ray.available_resources().get("CPU") == 4)

    def an_unreachable_or_foreign_address_is_refused(self):
        with pytest.raises(OptionError, match=r"No Ray cluster answers at 127\.0\.0\.1:9 "):
            cluster.connect("127.0.0.1:9").__enter__()
        with socket.create_server(("127.0.0.1", 0)) as silent:
            address = f"127.0.0.1:{silent.getsockname()[1]}"
            with pytest.raises(OptionError, match="is not a Ray cluster"):
                cluster.connect(address).__enter__()
        for address in ("head", "ray://127.0.0.1:10001"):
            with pytest.raises(OptionError, match="HOST:PORT"):
                cluster.connect(address).__enter__()

    def a_local_cluster_runs_tasks_and_leaves_nothing_running(self):
        with pytest.raises(OptionError, match="too few for 9999 worker"):
            cluster.connect("local", 9999).__enter__()
        before = set(processes(""))
        with cluster.connect("local", 1) as machines:
            statistics = machines.executor(os.getenv, ["RAY_USAGE_STATS_ENABLED"])
            assert statistics == ["0"]
            assert set(processes("")) > before
        eventually(lambda: set(processes("")) <= before)

    def ray_gpu_is_left_alone_by_a_build_of_jax_without_it(self):
        import ray

        logs = bt.read(decisions(), **ROLES)
        ray.init(num_cpus=2, num_gpus=1, include_dashboard=False, log_to_driver=False)
        try:
            with pytest.warns(bt.BacktrailWarning, match="its JAX is built without them"):
                policy = bt.train(logs, algorithm="bc", updates=5, hidden=[8], ray="auto")
        finally:
            ray.shutdown(wait_for_processes=True)
        assert policy.training["updates"] == 5

    def too_few_resources_are_refused(self):
        with pytest.raises(OptionError, match=r"has 4 CPU\(s\), too few for 5"):
            self.connect(5).__enter__()

    def tasks_run_side_by_side_and_hand_back_errors_and_warnings(self):
        def meet(number):
            (meeting / str(number)).touch()
            eventually(lambda: len(list(meeting.iterdir())) == 2)
            warn(f"task {number}")
            return number * 10

        def refuse(number):
            raise LogError(f"row {number} is bad")

        (meeting := self.folder / "meeting").mkdir()
        with self.connect() as machines:
            with pytest.warns(bt.BacktrailWarning, match="task [12]"):
                assert machines.executor(meet, [2, 1]) == [20, 10]
            with pytest.raises(LogError) as raised:
                machines.executor(refuse, [3])
        assert str(raised.value) == "row 3 is bad"

    def workers_import_the_modules_that_the_driver_did(self):
        (self.folder / "own_parts.py").write_text("")
        import_modules(["own_parts"], self.folder)
        with self.connect() as machines:
            assert machines.executor.call(lambda: "own_parts" in sys.modules)

    def a_path_that_a_node_cannot_see_is_refused(self):
        unseen = write_files(decisions(), self.nodes.hidden / "logs")
        seen = write_files(decisions(), self.folder / "seen")
        with self.connect() as machines:
            with pytest.raises(OptionError, match=r"cannot see .*head-only/logs"):
                machines.read(unseen, **ROLES)
            with pytest.raises(OptionError, match=r"cannot see .*head-only"):
                machines.convert(seen, self.nodes.hidden / "store", **ROLES)
        assert list(self.nodes.hidden.iterdir()) == [unseen]

    def convert_gives_the_same_episodes_as_one_machine(self):
        table = decisions()
        logs = write_files(pa.concat_tables([table, table.slice(0, 3)]), self.folder / "scattered")
        out, alone = self.folder / "store", bt.read(logs, **ROLES)
        with self.connect() as machines:
            converted = machines.convert(logs, out, memory="60KB", **ROLES)
            summary = machines.summary(converted)
        assert len(list(out.iterdir())) > 2
        assert_same_episodes(bt.read(out), alone)
        assert len(set(pq.read_table(out)["episode"].to_pylist())) == 60
        assert any("3 rows repeat" in warning for warning in converted.warnings)
        for key in ("format", "rows", "episodes", "ends", "actions", "warnings"):
            assert summary[key] == alone.summary()[key]

    def logs_without_a_key_give_the_same_episodes(self):
        for name, dropped in {"bandit": ["terminated"], "flags": []}.items():
            logs = write_files(decisions().drop(["user", "step", *dropped]), self.folder / name)
            roles = {"action": "offer", "reward": "spend"}
            with self.connect() as machines:
                assert_same_episodes(
                    machines.read(logs, memory="60KB", **roles), bt.read(logs, **roles)
                )

    def weights_outcomes_and_stated_chances_are_read_as_on_one_machine(self):
        table = decisions()
        table = table.append_column("kept", [np.full(len(table), 2.0)])
        logs = write_files(table, self.folder / "flagged")
        flags = ROLES | {
            "weight": "kept", "outcomes": "x", "minimise": True, "propensity": "uniform",
            "action_cost": "call=0.5,mail=0.1,push=0",
        }  # fmt: skip
        with self.connect() as machines:
            assert_same_episodes(
                machines.read(logs, memory="60KB", **flags), bt.read(logs, **flags)
            )

    def a_bad_cell_is_named_and_nothing_is_written(self):
        table = decisions()
        spend = np.where(np.arange(table.num_rows) == 54, np.inf, table["spend"])
        logs = write_files(table.drop("spend").append_column("spend", [spend]), self.folder / "bad")
        with self.connect() as machines, pytest.raises(LogError, match=r"1\.parquet.*row 7"):
            machines.convert(logs, self.folder / "bad-store", **ROLES)
        assert not list(self.folder.glob("*bad-store*"))

    def read_takes_a_ray_dataset(self):
        table = decisions()
        dataset = self.ray.data.from_arrow([table.slice(0, 100), table.slice(100)])
        assert_same_episodes(bt.read(dataset, **ROLES), bt.read(table, **ROLES))

    def folds_and_rollouts_give_the_same_results_as_tasks(self):
        from backtrail.evaluation import evaluate

        logs = bt.read(decisions(), **ROLES)
        with self.connect() as machines:
            value = evaluate("uniform", logs, executor=machines.executor).value
            played = bt.rollout("random", "CartPole-v1", episodes=6, executor=machines.executor)
        assert value.estimate == pytest.approx(evaluate("uniform", logs).value.estimate)
        assert list(played.returns) == list(bt.rollout("random", "CartPole-v1", episodes=6).returns)

    def auto_and_its_verdict_are_the_same_as_on_one_machine(self):
        logs = bt.read(decisions(), **ROLES, minimise=True)
        self.ray  # noqa: B018
        spread, alone = bt.train(logs, ray=ADDRESS, workers=1), bt.train(logs)
        assert (spread.version, len(spread.stages)) == (alone.version, 4)
        found, expected = (one.training["evaluation"]["difference"] for one in (spread, alone))
        assert found == pytest.approx(expected)

    def a_catalogue_is_read_and_learned_as_on_one_machine(self):
        logs = write_files(decisions(), self.folder / "offered")
        offers = {"offer": ["call", "mail", "push", "new"], "price": [3.0, 1.0, 0.0, 2.0]}
        pq.write_table(pa.table(offers), table := self.folder / "offers.parquet")
        flags = ROLES | {"action_table": table}
        expected = bt.read(logs, **flags)
        with self.connect() as machines:
            machines.convert(logs, store := self.folder / "offered-store", memory="60KB", **flags)
        assert_same_episodes(found := bt.read(store), expected)
        assert set(found.action_table.labels) == set(offers["offer"])
        assert bt.train(expected, ray=ADDRESS, workers=1).version == bt.train(expected).version

    def ctrl_c_leaves_nothing_running(self):
        logs, out = write_files(decisions(), self.folder / "endless"), self.folder / "policy"
        bt.read(logs, **ROLES).write(store := self.folder / "endless-store")
        self.nodes  # noqa: B018
        running = command(
            "train", store, "--out", out, "--algorithm", "bc", "--hidden", 8, "--updates", 10**9,
            "--checkpoint-every", "0.1s", "--set", "held_out=0", "--ray", ADDRESS, "--workers", 1,
        )  # fmt: skip
        checkpoint = out.with_suffix(".training") / "checkpoint.safetensors"
        eventually(lambda: checkpoint.exists() or running.poll() is not None, 300)
        assert processes(WORKER), running.communicate()
        running.send_signal(signal.SIGINT)
        output, errors = running.communicate(timeout=120)
        assert (output, running.returncode) == ("", 1)
        assert "--resume" in errors
        assert "Traceback" not in errors
        self._wait_until_idle()
        assert checkpoint.exists()

    def pooled_transforms_get_fresh_weights_and_their_errors_end_the_run(self):
        (notes := self.folder / "transforms").mkdir()

        class Noting:
            def __call__(self, episodes, policy):
                if (step := policy.training["global_step"]) == 20:
                    raise ZeroDivisionError("no bonus")
                (notes / f"{step} {os.getpid()}").touch()
                return {"reward": episodes.reward + 1}

        options = TrainOptions(
            algorithm="bc", updates=30, batch_size=16, hidden=(8,), transform_workers=2,
            set={"held_out": 0, "refresh_every": 10},
        )  # fmt: skip
        with self.connect(1) as machines, pytest.raises(ZeroDivisionError, match="no bonus"):
            machines.fit(bt.read(decisions(), **ROLES), options, transforms=[Noting])
        calls = sorted(note.name.split() for note in notes.iterdir())
        assert [step for step, _ in calls] == ["0", "0", "10", "10"]
        assert len({process for _, process in calls}) == 2
        self._wait_until_idle()

    def two_workers_match_one_on_joined_batches_though_a_worker_and_a_node_are_lost(self):
        from backtrail.training import fit

        logs, given, options = _given_batches()
        steps = []
        faults = {
            20: lambda: os.kill(processes(WORKER)[-1], signal.SIGKILL),
            30: self.nodes.lose_second_node,
        }

        def disturb(progress):
            steps.append(progress.step)
            if progress.step in faults:
                faults.pop(progress.step)()

        disturb.every = 10
        with self.connect() as machines, pytest.warns(bt.BacktrailWarning) as warned:
            together = machines.fit(logs, options, sampler=given[2], callbacks=[disturb])
        assert sum("worker was lost" in str(one.message) for one in warned) == 2
        assert steps.count(10) == 1, "it started again, and not from its checkpoint"
        assert together.training["updates"] == steps[-1] == 40
        assert set(together.subpolicies) == {"first", "second"}
        _assert_same_weights(together, fit(logs, options, sampler=given[1]))


def _given_batches():
    """Logs of two policies, and samplers for one and for two workers that agree on each batch."""
    import jax.numpy as jnp

    from backtrail.replay.samplers import Sampler

    # Episodes go p, p, q, q and so on, and shards take turns at them. So for either policy, a
    # worker's episode e is episode 2e or 2e + 1 of the whole.
    table = decisions(users=8)
    desk = np.where(np.isin(table["user"], ["u0", "u1", "u4", "u5"]), "p", "q")
    logs = bt.read(table.append_column("desk", [desk]), agent="desk", **ROLES)
    drawn = np.random.default_rng(1).integers(8, size=(40, 8))
    joined = [(drawn // 4 * 2 + rank) * 4 + drawn % 4 for rank in range(2)]

    def sampler(items):
        class Given(Sampler):
            def sample(self, state, count, size, step, key):
                return state, jnp.asarray(items, jnp.int32)[step], jnp.ones(size)

        return Given()

    options = TrainOptions(
        algorithm="cql", updates=40, batch_size=16, hidden=(8,), checkpoint_every="0.001s",
        policy_of={"p": "first", "q": "second"}, set={"held_out": 0},
    )  # fmt: skip
    return logs, {1: sampler(np.hstack(joined)), 2: sampler(drawn)}, options


def _assert_same_weights(found, expected):
    assert found.learner.arrays.keys() == expected.learner.arrays.keys()
    for name, values in expected.learner.arrays.items():
        np.testing.assert_allclose(found.learner.arrays[name], values, atol=1e-4, err_msg=name)


NAMES = [name for name in vars(Scenarios) if name.count("_") > 2 and not name.startswith("_")]


def main():
    # Ray and Gloo print to standard output, so answers get a copy of it to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scenarios = Scenarios(Path(folder))
        for name in sys.stdin:
            failure = None
            try:
                getattr(scenarios, name.strip())()
            except BaseException:
                failure = traceback.format_exc()
            print(json.dumps(failure), file=answers, flush=True)


if __name__ == "__main__":
    main()
