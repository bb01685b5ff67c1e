import shlex

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import backtrail as bt
from backtrail.audit import audit
from benchmarks import audit_logs as made
from benchmarks.audit_logs import without


def table_of(process, seed=0, **sizes):
    return process(np.random.default_rng(seed), **sizes)[0]


def audited(table, **options):
    logs = bt.read(pa.table(table) if isinstance(table, dict) else table, **options)
    return audit(logs, logs.options)


def told(table, kind, column, fix, **options):
    """The gravest finding is of this kind, and its message names the column and the fix."""
    finding = audited(table, **options)[0]
    assert (finding.kind, finding.undermines) == (kind, True)
    assert column in finding.columns and repr(column) in finding.message
    assert finding.fix.startswith(fix) and fix in finding.message
    return finding


def fixed(table, finding, **options):
    """The findings that are left once the fix is typed in."""
    words = shlex.split(finding.fix)
    typed = {k[2:].replace("-", "_"): v for k, v in zip(words[::2], words[1::2], strict=True)}
    return audited(table, **options | typed)


@pytest.mark.parametrize("name", made.CLEAN)
def test_a_clean_log_raises_no_alarm(name):
    assert audited(table_of(made.CLEAN[name])) == []


@pytest.mark.parametrize(
    ("case", "kind", "column"),
    [
        ("propensity-name", "unused_propensity", "p_logged"),
        ("chance-of-treatment", "propensity", "propensity"),
        ("action-echo", "echo", "price"),
        ("after-the-fact", "after_outcome", "pages_viewed"),
        ("repeat-users", "repeat_users", "user_id"),
        ("thinned", "unused_weight", "stands_for"),
    ],
)
def test_the_fix_is_named_and_works(case, kind, column):
    process, fix = made.FAULTY[case]
    table = table_of(process)
    assert fixed(table, told(table, kind, column, fix)) == []


def test_chances_that_needed_no_turning_round_are_told():
    rng = np.random.default_rng(0)
    x, explores = rng.normal(size=4000), rng.random(4000) < 0.1
    action = np.where((x > 0) != explores, "mail", "none")
    table = {"x": x, "action": action, "propensity": np.where(explores, 0.1, 0.9)}
    table["reward"] = rng.normal(size=4000)
    finding = bt.read(table, propensity_of="mail").findings[0]
    assert finding.undermines and finding.message.endswith("leave out --propensity-of mail.")


@pytest.mark.parametrize("case", ["propensity-name", "repeat-users", "thinned"])
def test_naming_the_features_hides_nothing(case):
    process, fix = made.FAULTY[case]
    [finding] = audited(table_of(process), features="x0,x1")
    assert finding.undermines and finding.fix == fix


def test_ignoring_a_weight_is_the_users_word_but_ignoring_users_is_not():
    [weight] = audited(table_of(made.thinned), ignore="stands_for")
    [users] = audited(table_of(made.repeat_users), ignore="user_id")
    assert (weight.undermines, users.undermines) == (False, True)


@pytest.mark.parametrize("case", ["action-echo", "after-the-fact", "repeat-users", "thinned"])
def test_it_needs_no_propensities(case):
    process, fix = made.FAULTY[case]
    assert audited(without(table_of(process), "propensity"))[0].fix == fix


def test_slower_return():
    table = table_of(made.episodes, features=4, wait=1.0)
    finding = told(table, "wait", "time", "--gamma-per")
    assert "after 'send' it is longer" in finding.message
    assert audited(table, gamma_per="1") == []


def test_ramp_up():
    table = table_of(made.ramp_up)
    [note] = fixed(table, told(table, "drift", "date", "--time date"))
    assert not note.undermines


def test_ramp_up_shows_in_the_order_of_rows():
    [finding] = audited(without(table_of(made.ramp_up), "date"))
    assert finding.undermines and finding.fix == "--time COLUMN"


@pytest.mark.parametrize("key", ["action", "reward", "x0"])
def test_a_sorted_log_is_no_ramp_up(key):
    table = without(table_of(made.segment_rule), "propensity")
    assert audited(pa.table(table).sort_by(key)) == []


def test_ramp_up_under_stated_chances():
    table = table_of(made.ramp_up)
    told(table, "drift", "date", "--propensity none", time="date", propensity="new=0.35,old=0.65")


def test_a_logger_that_changed_between_files(tmp_path):
    table = pa.table(without(table_of(made.ramp_up), "date"))
    pyarrow.csv.write_csv(table[:3000], tmp_path / "first.csv")
    pyarrow.csv.write_csv(table[3000:], tmp_path / "second.csv")
    [finding] = audited(tmp_path, propensity="new=0.35,old=0.65")
    assert finding.undermines and "between files" in finding.message


def test_a_file_for_each_arm_is_no_change(tmp_path):
    table = table_of(made.plain_ab)
    for arm in ("hold", "send"):
        rows = pa.table(table).filter(table["action"] == arm)
        pyarrow.csv.write_csv(rows, tmp_path / f"{arm}.csv")
    assert audited(tmp_path) == []


def test_weak_echoes_add_up():
    assert audited(table_of(made.weak_echoes))[0].kind == "echo"


def test_a_noisy_echo_among_many_features():
    table = table_of(made.targeted)
    told(table | {"x7": table["x7"] + 0.6 * (table["action"] == 2)}, "echo", "x7", "--ignore x7")


def test_an_echo_of_a_dose():
    table = table_of(made.doses)
    told(table | {"x7": table["x7"] + table["action"]}, "echo", "x7", "--ignore x7")


def test_the_fix_keeps_what_is_already_ignored():
    table = table_of(made.action_echo)
    table["list price"] = table.pop("price")
    assert audited(table, ignore="x2")[0].fix == "--ignore 'x2,list price'"


def test_an_arm_that_was_filtered_out():
    table = without(table_of(made.action_echo), "price")
    rows = pa.table(table).filter(table["action"] < 2)
    [finding] = audited(rows)
    assert finding.undermines and "times as often" in finding.message and not finding.fix


def test_the_treatment_received_is_not_the_one_assigned():
    table = table_of(made.plain_ab)
    received = np.where(table["x1"] > 1, "hold", table["action"])
    table |= {"assigned": table["action"], "action": received}
    told(table, "propensity", "assigned", "--action assigned")


@pytest.mark.parametrize("spelled", [str, int])
def test_a_few_clinics_that_were_assigned_whole(spelled):
    table = table_of(made.repeat_users, users=12)
    table = {name: np.tile(column, 5) for name, column in table.items()}
    table["x0"] = np.arange(1200) / 7
    table["clinic"] = [spelled(user) for user in table.pop("user_id")]
    told(table, "repeat_users", "clinic", "--episode clinic")


def test_a_switchback_test():
    table, day = table_of(made.plain_ab), np.arange(5000) // 250
    table |= {"time": np.arange(5000), "action": np.random.default_rng(1).permutation(20)[day] % 2}
    assert "switches for everyone" in audited(table)[0].message
    assert audited(table | {"episode": day}) == []


def test_rows_that_a_join_multiplied():
    table = table_of(made.customers)
    lines = np.where(table["reward"] > 0, 2, 1)
    [finding] = audited({name: np.repeat(column, lines) for name, column in table.items()})
    assert finding.undermines and f"{1 - 5000 / lines.sum():.0%} of the rows" in finding.message


def test_a_code_for_not_measured():
    table = table_of(made.plain_ab)
    table["reward"] = np.where(table["x1"] > 2, 99, np.round(5 + table["x2"] + table["x3"]))
    assert "missing=99" in audited(without(table, "x1"))[0].fix


def test_a_reward_that_is_a_running_total():
    table = table_of(made.episodes, features=2)
    table["reward"] = np.abs(table["reward"]).reshape(20, -1).cumsum(axis=0).ravel()
    assert "running total" in audited(table)[0].message


def test_a_thinned_control_group():
    table = table_of(made.plain_ab, rows=10_000)
    table["w"] = np.where(table["action"] == "hold", 4, 1)
    told(
        pa.table(table).filter(np.arange(10_000) % table["w"] == 0),
        "unused_weight",
        "w",
        "--weight w",
    )


def test_propensities_that_one_arm_lacks_are_not_wrong():
    table = table_of(made.plain_ab)
    assert audited(table | {"propensity": np.where(table["action"] == "send", 0.5, np.nan)}) == []


def test_sessions_of_users_who_were_assigned_once():
    table = table_of(made.repeat_users)
    table["episode"] = np.arange(len(table["reward"])) // 4
    told(table, "repeat_users", "user_id", "--episode user_id")


def test_a_running_total_may_not_hold_its_own_rows_reward():
    table = table_of(made.episodes, features=2)
    total = table["reward"].reshape(20, -1).cumsum(axis=0).ravel()
    assert audited(table | {"so_far": total - table["reward"]}) == []
    told(table | {"so_far": total}, "after_outcome", "so_far", "--ignore so_far")


def test_a_total_from_today_holds_the_reward_and_a_balance_does_not():
    table, rng = table_of(made.plain_ab), np.random.default_rng(1)
    before, wanted = rng.gamma(1, 100, 5000), (rng.random(5000) < 0.3) * rng.gamma(2, 40, 5000)
    assert audited(table | {"balance": before, "reward": np.minimum(wanted, before)}) == []
    table |= {"lifetime": before + wanted, "reward": wanted}
    told(table, "after_outcome", "lifetime", "--ignore lifetime")


def test_a_large_log_is_sampled_by_whole_users():
    told(table_of(made.repeat_users, users=12_000), "repeat_users", "user_id", "--episode user_id")


@pytest.mark.parametrize(
    ("reward", "later"), [("spend", {"visit", "conversion"}), ("visit", {"spend", "conversion"})]
)
def test_raw_hillstrom(data, reward, later):
    path, roles = data / "trials" / "hillstrom.csv.gz", {"action": "segment", "reward": reward}
    [finding] = audited(path, **roles)
    assert finding.undermines and set(finding.columns) == later
    assert fixed(path, finding, **roles, propensity="uniform") == []


def test_raw_actg_175(data):
    spaces = pyarrow.csv.ParseOptions(delimiter=" ")
    table = pyarrow.csv.read_csv(data / "trials" / "ACTG175.txt", parse_options=spaces)
    told(table, "echo", "treat", "--ignore treat", action="arms", reward="cd420")


def test_open_bandit_propensities(data):
    path = data / "obd" / "bts-all.csv.gz"
    roles = {"action": "item_id", "reward": "click", "time": "timestamp"}
    finding = told(path, "unused_propensity", "propensity_score", "--propensity", **roles)
    assert fixed(path, finding, **roles) == []


@pytest.mark.parametrize("rate", [0.01, 0.3])
def test_a_click_rate_in_the_action_table_must_come_from_earlier_logs(rate):
    rng = np.random.default_rng(0)
    true_rate = rate * rng.uniform(0.5, 1.5, 300)
    item = rng.integers(300, size=6000)
    click = rng.binomial(1, true_rate[item])
    clicks = np.bincount(item, click)
    table = {"item": np.arange(300), "true_rate": true_rate, "clicks": clicks}
    table |= {
        "rate_last_month": rng.binomial(20, true_rate) / 20,
        "rate": clicks / np.bincount(item),
    }
    log = {"x": rng.normal(size=6000), "item": item, "reward": click}
    logs = bt.read(log, action="item", propensity="uniform", action_table=table)
    found = {each.columns: each.undermines for each in audit(logs, logs.options)}
    assert found == {("clicks",): True, ("rate",): True}


def test_a_feature_that_a_near_greedy_policy_goes_by_is_no_echo():
    rng = np.random.default_rng(0)
    segment = rng.integers(3, size=1500)
    item = np.where(rng.random(1500) < 0.1, rng.integers(2000, size=1500), segment)
    log = {"segment": np.array(["a", "b", "c"])[segment], "item": item.astype(str)}
    log |= {"propensity": 0.9 * (item == segment) + 0.1 / 2000, "reward": rng.normal(size=1500)}
    logs = bt.read(log, action="item")
    blamed = {name for each in audit(logs, logs.options) for name in each.columns}
    assert "segment" not in blamed
