"""`auto`, and the evaluation of trained policies. One small log and network keep compilation short."""

from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import backtrail as bt
from backtrail.auto import choose
from backtrail.auto.candidates import recipes
from backtrail.auto.ranking import greedy_is_safer, rank
from backtrail.evaluation import evaluate
from backtrail.evaluation.evaluating import steps_of
from backtrail.evaluation.study import Study
from backtrail.spec import OptionError, TrainOptions
from tests.builders import make_episodes
from tests.evaluation.logs import two_rooms

SMALL = {"hidden": (16,), "batch_size": 64, "gamma": 0.5}
SETTINGS = {"held_out": 0, "learning_rate": 0.01, "averaging": 20}
ROOMS = {"x": np.array(["s", "t"])}


def options(**more):
    return TrainOptions.parse(SMALL | {"updates": 300, "set": SETTINGS} | more)


@cache
def rooms(seed=0):
    return bt.read(two_rooms(1000, seed=seed))


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("workspace")


@pytest.fixture(scope="module")
def choice(workspace):
    return choose(rooms(), options(), workspace=workspace)


def test_auto_finds_the_best_policy_and_says_better(choice):
    acted = choice.policy.act(ROOMS)
    assert (list(acted["action"]), list(acted["propensity"])) == (["a", "b"], [1, 1])
    assert choice.evaluation.verdict == "better"
    assert choice.evaluation.value.estimate == pytest.approx(5, abs=0.05)
    assert choice.policy.training["evaluation"] == choice.evaluation.to_dict()


def test_candidates_are_judged_as_they_would_be_saved(choice):
    gains = {row["name"]: row["difference"]["estimate"] for row in choice.table}
    (winner,) = [row["name"] for row in choice.table if row["chosen"]]
    assert {row["algorithm"] for row in choice.table} == {"bc", "cql", "iql", "bcq"}
    assert gains["clone"] == pytest.approx(0, abs=0.35)
    assert gains[winner] == pytest.approx(2.5, abs=0.35)
    halves = [gain for name, gain in gains.items() if name.startswith("50%")]
    assert halves == pytest.approx([(gains["clone"] + gains[winner]) / 2] * 2, abs=0.02)


def test_the_winner_remembers_what_it_was_trained_and_chosen_on(choice):
    trained, remembered = choice.candidates["clone"].trained_on, choice.policy.trained_on
    assert (len(trained), len(remembered)) == pytest.approx((550, 750), abs=50)
    again = evaluate(choice.policy, rooms())
    assert again.diagnostics["left_out"]["trained_on"] == len(remembered)
    assert again.diagnostics["episodes"] == 1000 - len(remembered)
    assert again.difference == choice.evaluation.difference
    assert evaluate("uniform", rooms(), against=choice.policy).diagnostics["episodes"] < 300
    assert evaluate(choice.policy, two_rooms(1000, seed=1)).diagnostics["episodes"] == 1000


def test_resuming_takes_up_the_finished_candidates(choice, workspace):
    steps = []
    again = choose(rooms(), options(), workspace=workspace, resume=True, callbacks=[steps.append])
    assert (again.policy.version, again.table, steps) == (choice.policy.version, choice.table, [])


def test_each_candidate_continues_its_own_kind(choice):
    later = choose(rooms(), options(updates=0, explore=0.2), start=choice.candidates, test=False)
    assert later.evaluation is None
    assert len(later.policy.trained_on) == 1000
    for name, earlier in choice.candidates.items():
        assert later.candidates[name].with_rule(explore=0).version == earlier.version
    assert later.policy.act(ROOMS, probabilities=True)["p_a"] == pytest.approx([0.9, 0.1])
    best = max(row["difference"]["estimate"] for row in later.table)
    held_out = rooms().select(lambda e: ~np.isin(e.identity, later.candidates["clone"].trained_on))
    logged = evaluate("uniform", held_out, gamma=0.5).baseline.estimate
    assert best == pytest.approx(0.9 * 5 - logged, abs=0.02)


def test_warm_start_with_no_updates_keeps_the_earlier_policy(choice):
    kept = choose(bt.read(two_rooms(40, seed=1)), options(updates=0), start=choice.policy).policy
    assert kept.version == choice.policy.version


def test_a_budget_skips_candidates_but_never_the_clone():
    found = choose(rooms(), options(updates=10**7, budget="0.000001s"))
    assert list(found.candidates) == ["clone"]
    assert found.policy.training["updates"] < 1000
    assert sum("budget" in row["note"] for row in found.table) >= 4


def test_the_clone_wins_where_no_action_matters(choice):
    noise = np.random.default_rng(0).random(600) < 0.05
    episodes = bt.read(two_rooms(300, seed=1) | {"reward": noise * 1.0}).load()
    study = Study(steps_of(episodes, None, 0.5, None, 0))
    _, winner = rank(study, choice.candidates, sample=False, deadline=None)
    assert winner.name == "clone"
    assert winner.policy.act(ROOMS)["propensity"] == pytest.approx([0.5, 0.5], abs=0.1)


def test_a_log_too_small_to_split_gives_the_clone_and_says_so():
    with pytest.warns(bt.BacktrailWarning, match="too few to choose"):
        found = choose(bt.read(two_rooms(40)), options(updates=20))
    assert (found.policy.training["chosen"], len(found.policy.trained_on)) == ("clone", 40)
    assert (found.evaluation.verdict, found.evaluation.value.estimate) == ("unclear", None)
    assert "clone" in found.evaluation.reasons[0]


def test_the_fallback_clone_is_greedy_only_where_slips_add_up():
    uneven = np.resize([0.7, 0.3], 100)
    assert greedy_is_safer(make_episodes([50, 50], propensity=uneven))
    assert greedy_is_safer(make_episodes([1] * 100, action=uneven))
    assert not greedy_is_safer(make_episodes([2] * 50, propensity=uneven))
    assert not greedy_is_safer(make_episodes([50, 50], propensity=np.full(100, 0.5)))


def test_a_setting_goes_to_the_candidates_that_have_it():
    actions = rooms().spec.actions
    planned = recipes(options(set={"conservatism": "2", "dropout": 0.1}), actions)
    assert [r.name for r in planned if "conservatism" in r.options.set] == ["cql-conservatism-2"]
    assert all(recipe.options.set["dropout"] == 0.1 for recipe in planned)
    with pytest.raises(OptionError, match="no setting 'dropuot'"):
        recipes(options(set={"dropuot": 0.1}), actions)


@pytest.mark.parametrize("seed", range(4))
def test_an_undertrained_policy_is_not_called_better(seed):
    """The logger is right nine times in ten, so only the very best policy beats it."""
    rng, log = np.random.default_rng(seed), two_rooms(1000, seed=1)
    first, right = log["time"] == 0, rng.random(2000) < 0.9
    log |= {
        "action": np.where(first == right, "a", "b"),
        "propensity": np.where(right, 0.9, 0.1),
        "reward": right * np.where(first, 1, 8) + rng.normal(size=2000),
    }
    policy = bt.train(rooms(), algorithm="cql", updates=0, seed=seed, set=SETTINGS, **SMALL)
    lucky = list(policy.act(ROOMS)["action"]) == ["a", "b"]
    assert evaluate(policy, bt.read(log)).verdict == ("better" if lucky else "worse")
    assert evaluate(policy.with_rule(sample=True), bt.read(log)).verdict == "worse"


def test_an_overconfident_policy_is_not_called_better(choice):
    """It learned that b pays 8 in t. In this log b is a loss there, or is hardly ever tried."""
    log = two_rooms(1000, seed=1)
    changed = log | {"reward": np.where(log["time"] == 1, -log["reward"], log["reward"])}
    assert evaluate(choice.policy, bt.read(changed)).verdict == "worse"
    tried = (log["time"] == 1) & (np.arange(2000) < 10)
    shy = log | {
        "action": np.where(tried, "b", "a"),
        "reward": tried * 8.0,
        "propensity": np.where(tried, 0.005, 0.995),
    }
    found = evaluate(choice.policy, bt.read(shy))
    assert (found.verdict, found.difference.low) == ("unclear", None)


def test_a_policy_with_memory_is_judged_with_its_history():
    """Only the first row shows the cue, and each row pays for an action that matches it."""

    def cues(seed, skill):
        rng = np.random.default_rng(seed)
        cue, step = np.repeat(rng.choice([-1, 1], 600), 3), np.tile(np.arange(3), 600)
        right = rng.random(1800) < skill
        log = {
            "episode": np.arange(1800) // 3 + 600 * seed,
            "x": cue * (step == 0.0),
            "action": np.where(right, cue, -cue),
            "reward": right + rng.normal(0, 0.3, 1800),
            "propensity": np.where(right, skill, 1 - skill),
        }
        return bt.read(log)

    policy = bt.train(
        cues(0, 0.95), algorithm="bc", encoder="gru", updates=150, set=SETTINGS, **SMALL
    )
    found = evaluate(policy, cues(1, 0.5))
    assert found.value.estimate == pytest.approx(1.75, abs=0.1)
    assert found.verdict == "better"


def test_each_agent_is_judged_by_its_own_policy(choice):
    """q is paid the opposite of what p is, and only p's policy explores."""
    decider = choice.policy.deciders["default"]
    policy = choice.policy.replace(
        deciders={"one": decider.with_rule(explore=0.5), "other": decider},
        policy_of={"p": "one", "q": "other"},
    )
    p, q = two_rooms(1000, seed=1), two_rooms(1000, seed=2)
    q |= {"reward": -q["reward"], "episode": p["episode"]}
    log = {name: np.concatenate([p[name], q[name]]) for name in p}
    found = evaluate(policy, bt.read(log | {"agent": np.repeat(["p", "q"], 2000)}))
    gains = {name: gain["estimate"] for name, gain in found.diagnostics["agents"].items()}
    assert gains == pytest.approx({"p": 1.25, "q": -2.5}, abs=0.2)
    assert found.diagnostics["units"] == 1000
    assert any("held as logged" in reason for reason in found.reasons)


@pytest.fixture(scope="module")
def files(choice, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    choice.policy.save(folder / "policy")
    log = two_rooms(500, seed=5)
    pyarrow.csv.write_csv(pa.table(log | {"advice": ["a"] * 1000}), folder / "log.csv")
    return folder / "policy", folder / "log.csv"


def test_the_command_prints_the_contracts_keys(cli, files):
    result = cli("evaluate", *files, "--json").json
    assert result["verdict"] == "better"
    assert "gamma 0.5" in result["quantity"]
    assert result["value"]["estimate"] == pytest.approx(5, abs=0.05)
    assert result["diagnostics"]["headline"] in result["estimators"]
    assert result["diagnostics"]["modelled_share"] == 0
    for found in [result["baseline"], result["difference"], *result["estimators"].values()]:
        assert found["low"] <= found["estimate"] <= found["high"]


@pytest.mark.parametrize(
    ("flags", "value", "baseline"),
    [
        (["--against", "always:b"], 5, 4),
        (["--against", "column:advice"], 5, 1),
        (["--against", "uniform", "--horizon", 1], 1, 0.5),
        (["--against", "always:b", "--explore", 0.4, "--gamma", 1], 7.2, 8),
    ],
)
def test_the_commands_flags_set_the_quantity(cli, files, flags, value, baseline):
    result = cli("evaluate", *files, *flags, "--json").json
    found = (result["value"]["estimate"], result["baseline"]["estimate"])
    assert found == pytest.approx((value, baseline), abs=0.05)


def test_the_command_prints_the_verdict_first_and_writes_a_report(cli, files, tmp_path):
    policy, log = files
    done = cli("evaluate", "always:b", log, "--against", policy, "--report", tmp_path / "r.html")
    assert done.out.startswith("Verdict: worse")
    assert "always:b" in (tmp_path / "r.html").read_text()


def test_the_command_refuses_bad_usage(cli, files):
    policy, log = files
    mistyped = cli("evaluate", "unifrom", log)
    assert (mistyped.status, "always:LABEL" in mistyped.err) == (2, True)
    assert cli("evaluate", policy, log, "--report", log).status == 2
    assert log.read_text().startswith('"episode"')
