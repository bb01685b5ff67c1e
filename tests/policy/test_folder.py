import json
import os
import pickle
import sys

import fsspec
import jax
import numpy as np
import pytest

from backtrail import models
from backtrail.models.encoder_registry import ENCODERS
from backtrail.policy import LearnerState, check_writable, folder, load, mix
from backtrail.spec import PolicyError, ReadOptions
from tests.policy.examples import example_policy, fixed_policy, make_coding, make_config, policy_of
from tests.policy.plugin import GatedConfig

ROW = {"x": 0.3, "member": True, "place": [1, 2], "plan": "paid", "town": "t3"}


@pytest.fixture
def policy():
    return example_policy("mlp", "initial").replace(
        gamma=0.5,
        trained_on=np.array([2**63 + 1, 4], np.uint64),
        training={"algorithm": "bc", "updates": 1200, "loss": float("nan")},
        learner=LearnerState(
            {"step": 3}, {"moment": np.arange(6.0).reshape(2, 3).T, "count": np.array(7)}
        ),
    )


@pytest.fixture
def saved(policy, tmp_path):
    policy.save(tmp_path / "policy")
    return tmp_path / "policy"


def edit_manifest(path, change):
    manifest = json.loads((path / "policy.json").read_text())
    change(manifest)
    (path / "policy.json").write_text(json.dumps(manifest))


def test_no_pickle(policy, saved, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("pickle was used")

    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, refuse)
    moved = saved.rename(tmp_path / "moved")
    assert load(moved).act(ROW, probabilities=True, seed=0) == policy.act(
        ROW, probabilities=True, seed=0
    )
    for file in moved.iterdir():
        content = file.read_bytes()
        header = (
            content
            if file.suffix == ".json"
            else content[8 : 8 + int.from_bytes(content[:8], "little")]
        )
        assert isinstance(json.loads(header), dict)
    edit_manifest(moved, lambda manifest: manifest.update(format_version=3))
    with pytest.raises(PolicyError, match="Upgrade backtrail"):
        load(moved)


def test_everything_comes_back(policy, saved):
    loaded = load(saved)
    assert (loaded.version, loaded.gamma, loaded.read_options) == (
        policy.version,
        0.5,
        policy.read_options,
    )
    assert loaded.trained_on.tolist() == [2**63 + 1, 4]
    assert loaded.training == {"algorithm": "bc", "updates": 1200, "loss": None}
    assert loaded.learner.info == {"step": 3}
    assert loaded.learner.arrays["moment"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert loaded.learner.arrays["count"].shape == ()


def test_the_acting_rule_is_stored(tmp_path):
    mixed = mix([(0.25, fixed_policy([1, 0, 0])), (0.75, fixed_policy([0, 0, 0], sample=True))])
    mixed.with_rule(explore=0.3).save(tmp_path)
    assert load(tmp_path).act({"x": 0}, probabilities=True)["p_a"] == pytest.approx(0.7 * 0.5 + 0.1)


def test_the_version_follows_the_answers_and_not_the_record(policy):
    assert policy.replace(training={}).version == policy.version
    assert policy.with_rule(explore=0.1).version != policy.version
    assert fixed_policy([1, 0, 0]).version != fixed_policy([0, 1, 0]).version


def test_acting_does_not_read_the_learner(saved):
    (saved / "learner.safetensors").write_bytes(b"broken")
    loaded = load(saved)
    assert loaded.act(ROW)["offer"] in "abc"
    with pytest.raises(PolicyError, match=r"learner\.safetensors"):
        _ = loaded.learner.arrays
    (saved / "learner.safetensors").unlink()
    assert load(saved).learner is None


def test_the_learner_outlives_its_folder_and_can_travel(saved):
    loaded = load(saved)
    loaded.act(ROW)
    fixed_policy([1, 0, 0]).save(saved)
    copy = pickle.loads(pickle.dumps(loaded))
    assert copy.learner.info == {"step": 3}
    assert copy.act(ROW, seed=1) == loaded.act(ROW, seed=1)


@pytest.mark.parametrize(
    "name", ["policy.json", "weights.safetensors", "training.json", "trained_on.safetensors"]
)
@pytest.mark.parametrize("harm", ["cut", "deleted"])
def test_a_damaged_file_gets_a_plain_error(saved, name, harm):
    file = saved / name
    file.unlink() if harm == "deleted" else file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(PolicyError, match="damaged"):
        load(saved)


@pytest.mark.parametrize(
    "change",
    [
        lambda subpolicy: subpolicy.pop("coding"),
        lambda subpolicy: subpolicy.update(explore=7),
        lambda subpolicy: subpolicy["coding"]["centre"].pop(),
        lambda subpolicy: subpolicy["coding"]["actions"]["labels"].pop(),
        lambda subpolicy: subpolicy["components"][0]["model"]["head"].update(size=4),
    ],
)
def test_a_description_that_does_not_fit_gets_a_plain_error(saved, change):
    edit_manifest(saved, lambda manifest: change(manifest["deciders"]["default"]))
    with pytest.raises(PolicyError, match=str(saved)):
        load(saved)


def test_loading_something_else_says_so(tmp_path):
    (tmp_path / "log.csv").write_text("x\n1\n")
    for path, message in [
        (tmp_path / "none", "no such folder"),
        (tmp_path, "not a policy"),
        (tmp_path / "log.csv", "not a policy"),
    ]:
        with pytest.raises(PolicyError, match=message):
            load(path)


def test_nothing_but_a_policy_is_ever_replaced(policy, tmp_path):
    theirs = tmp_path / "policy.json"
    theirs.write_text('{"Statement": []}')
    for target, message in [(tmp_path, "not a policy"), (theirs, "is a file")]:
        with pytest.raises(PolicyError, match=message):
            policy.save(target)
    with pytest.raises(PolicyError, match="not a writable folder"):
        check_writable(theirs / "below" / "policy")
    assert os.listdir(tmp_path) == ["policy.json"]
    assert theirs.read_text() == '{"Statement": []}'


def test_saving_again_drops_its_own_old_files_and_keeps_the_users(policy, saved, tmp_path):
    (extra := tmp_path / "extra").write_text("ours")
    policy.save(saved, extra_files={"events/old": extra})
    (saved / "events" / "notes.txt").write_text("mine")
    (saved / "report.html").write_text("also mine")
    (saved / "link").symlink_to(tmp_path)
    fixed_policy([1, 0, 0]).save(saved, extra_files={"report.html": extra})
    assert os.listdir(saved / "events") == ["notes.txt"]
    assert (saved / "report.html.kept").read_text() == "also mine"
    assert (saved / "link").readlink() == tmp_path
    assert not (saved / "learner.json").exists()


def test_a_failed_save_leaves_the_earlier_policy(policy, saved, tmp_path, monkeypatch):
    def full_disk(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(folder, "_carry_over", full_disk)
    with pytest.raises(OSError, match="No space"):
        fixed_policy([1, 0, 0]).save(saved)
    assert load(saved).version == policy.version
    assert os.listdir(tmp_path) == ["policy"]


def test_other_file_systems_work_and_their_options_are_not_saved(policy, tmp_path):
    system, path = fsspec.filesystem("memory"), f"/{tmp_path.name}/policy"
    fixed_policy([1, 0, 0]).save(path, filesystem=system)
    system.pipe(f"{path}/notes.txt", b"mine")
    secret = ReadOptions(action="offer", storage_option={"secret_key": "hunter2"})
    policy.replace(read_options=secret).save(path, filesystem=system)
    loaded = load(path, filesystem=system)
    assert (loaded.version, loaded.learner.info) == (policy.version, {"step": 3})
    assert system.cat(f"{path}/notes.txt") == b"mine"
    assert b"hunter2" not in system.cat(f"{path}/policy.json")


def test_a_users_encoder_survives_and_is_never_imported_by_name(tmp_path, monkeypatch):
    coding = make_coding()
    config = make_config(coding, GatedConfig(width=4))
    policy = policy_of(coding, config, config.build(seed=5), sample=True)
    policy.save(tmp_path)
    loaded = load(tmp_path)
    assert loaded.act({"x": 2}, probabilities=True, seed=0) == policy.act(
        {"x": 2}, probabilities=True, seed=0
    )
    assert jax.tree.all(
        jax.tree.map(
            np.array_equal,
            *(models.weights_of(p.subpolicy_for().scorers[0].actor) for p in (policy, loaded)),
        )
    )

    monkeypatch.delitem(ENCODERS, "gated")
    with pytest.raises(PolicyError, match="'gated' is not registered"):
        load(tmp_path)
    edit_manifest(
        tmp_path,
        lambda m: m["deciders"]["default"]["components"][0]["model"]["encoder"].update(kind="this"),
    )
    with pytest.raises(PolicyError, match="not registered"):
        load(tmp_path)
    assert "this" not in sys.modules


def test_a_notebook_shows_the_policy_with_its_text_escaped(policy):
    marked = policy.replace(training={"algorithm": "<script>", "updates": 1200})
    assert "&lt;script&gt;, 1,200 updates" in marked._repr_html_()
    assert "x, member, place, plan, town" in repr(policy)
