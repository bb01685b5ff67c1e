import shutil
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pytest

import backtrail as bt
from backtrail.demo import ROLES, simulate
from backtrail.pipeline.wording import for_page
from backtrail.reports import evaluation_page, logs_page, status_page
from backtrail.reports.charts import Axis, interval_axis
from backtrail.reports.numbers import estimate, number, percent

MARKUP = '"><img src=x>&amp;{{7*7}}</svg>'
LONG = "a_name_that_goes_on_" * 8


@pytest.fixture(scope="module")
def logs():
    table = simulate(300).rename_columns({"engagement": MARKUP, "visit": LONG})
    for name in ("offer", "plan"):
        cells = [MARKUP if x in ("tips", "basic") else x for x in table[name].to_pylist()]
        table = table.set_column(table.column_names.index(name), name, pa.array(cells))
    return bt.read(table, **ROLES)


@pytest.fixture(scope="module")
def details(logs):
    curves = {"step": [10, 20, 30], "loss": [3, 2, 1], "held_out_loss": [4, None, float("nan")]}
    training = {"algorithm": "dqn", "updates": 30, "rows": 100, "curves": curves}
    return bt.evaluate(f"always:{MARKUP}", logs).details() | {"training": training}


def mailing(effect, **training):
    """The details of a policy for a log in which mail adds `effect(age)` to visits, and annoys."""
    rng = np.random.default_rng(0)
    age, mailed = rng.integers(20, 60, 3000), rng.random(3000) < 0.5
    log = {
        "age": age,
        "action": np.where(mailed, MARKUP, "none"),
        "visits": 2 + mailed * effect(age) + rng.normal(0, 0.5, 3000),
        "unsubscribed": rng.random(3000) < 0.05 + 0.2 * mailed,
    }
    roles = {"reward": "visits", "outcomes": "unsubscribed", "propensity": "uniform"}
    logs = bt.read(log, **roles, action_cost={MARKUP: 0.1, "none": 0})
    policy = bt.train(logs, algorithm="linear", **training) if training else f"always:{MARKUP}"
    return bt.evaluate(policy, logs, limit=training.get("limit", ())).details()


@pytest.fixture(scope="module")
def budgeted():
    return mailing(lambda age: (40 - age) / 10, limit=["cost<=0.03", "unsubscribed<=0.3"])


@pytest.fixture(scope="module")
def pages(logs, details, budgeted):
    def run(number, **more):
        plain = {
            "state": "skipped",
            "reason": MARKUP,
            "rows": 0,
            "global_step": 10,
            "verdict": None,
        }
        period = ["2026-03-02T00:00:00+00:00", "2026-03-03T00:00:00+00:00"]
        return {"id": number, "period": period, "warnings": [LONG], **plain, **more}

    judged = {key: details[key] for key in ("verdict", "value", "baseline", "difference")}
    runs = [run(1), run(2, state="done", rows=500, promoted=True, **judged), run(3)]
    return {
        "evaluation": evaluation_page(details),
        "budgeted": evaluation_page(budgeted),
        "logs": logs_page(logs.summary()),
        "status": status_page({"project": MARKUP, "runs": runs, "live_run": 2}),
    }


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.text += " " * (tag in ("b", "small", "td"))

    def handle_data(self, data):
        self.text += data if self.lasttag != "style" else ""


@pytest.mark.parametrize("name", ["evaluation", "budgeted", "logs", "status"])
def test_text_from_logs_stays_text(pages, name):
    parsed = Parsed(pages[name])
    assert MARKUP in parsed.text
    assert not {"img", "script"} & set(parsed.tags)
    assert "None" not in pages[name] and "nan" not in pages[name].split()


def assert_in_order(page, *parts):
    text = " ".join(Parsed(page.partition("<body>")[2]).text.split())
    for part in parts:
        assert part in text
        text = text.partition(part)[2]


def test_the_report_gives_the_verdict_and_then_the_figures(pages, details):
    assert_in_order(
        pages["evaluation"],
        f"{details['verdict'].capitalize()}:",
        details["reasons"][0],
        "What the policy does differently",
        "By segment",
        details["assumptions"][0],
        "Effective sample size, by step",
        "Loss, by update",
    )


def test_the_report_starts_with_what_the_signer_needs(pages, budgeted):
    assert_in_order(
        pages["budgeted"],
        "Better: use this policy It chooses “none” in 7",
        "Change in visits less cost per decision " + estimate(budgeted["difference"], signed=True),
        "Cost per decision 0.02",
        "Personalising Pays",
        "cost<=0.03",
        "holds",
        "unsubscribed",
        "falls",
        "age <= 3",
        "By segment",
        "Gain against budget",
        "estimated in several ways",
        "Checks",
    )


def test_the_first_screen_says_when_not_to_use_a_policy(budgeted):
    assert_in_order(
        evaluation_page(mailing(lambda age: -1)), "Worse: do not use", "Not used", "rises"
    )
    broken = budgeted | {"verdict": "unclear", "limits": [budgeted["limits"][0] | {"holds": False}]}
    assert_in_order(evaluation_page(broken), "it breaks a limit", "broken")
    rival = {
        "name": "always:none",
        "verdict": "worse",
        "difference": {"estimate": -2, "low": -3, "high": -1},
    }
    beaten = budgeted | {"limits": [], "untargeted": None, "comparisons": [rival]}
    assert_in_order(
        evaluation_page(beaten), "one action for all", "Does not pay −2.0 (−3.0 to −1.0)"
    )


def test_pages_hold_with_next_to_nothing_to_show():
    prices = {"x": np.zeros(30), "action": np.linspace(0.5, 9.5, 30), "reward": np.ones(30)}
    logs = bt.read(prices)
    assert "A number from 0.500 to 9.50" in logs_page(logs.summary())
    assert "Unclear" in evaluation_page(bt.evaluate("uniform", logs).details())
    assert "Unclear" in evaluation_page(bt.evaluate("uniform", logs.split(0)[0]).details())
    status = {"project": "shop", "runs": [], "live_run": None, "live": None}
    assert "No policy is live" in status_page(for_page(status))


@pytest.mark.slow
def test_pages_fit_a_desk_and_a_phone_and_fetch_nothing(pages, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    quiet = ["background-networking", "component-update", "sync", "quic", "gpu"]
    with playwright.sync_playwright() as driver:
        flags = [f"--disable-{name}" for name in quiet]
        page = driver.chromium.launch(executable_path=chromium, args=flags).new_page()
        fetched, complaints = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        for name, html in pages.items():
            (tmp_path / f"{name}.html").write_text(html, encoding="utf-8")
            page.goto((tmp_path / f"{name}.html").as_uri(), timeout=120_000)
            for width in (1280, 360):
                page.set_viewport_size({"width": width, "height": 700})
                assert page.evaluate("document.documentElement.scrollWidth") <= width, name
                assert page.locator("h1").bounding_box()["y"] < 200
                charts = page.locator("svg[role=img]").evaluate_all(
                    "charts => charts.map(chart => chart.getBoundingClientRect().width)"
                )
                assert min(charts) > 60, name
                if name == "budgeted":
                    assert page.locator(".guards").bounding_box()["y"] < 620
            if name == "budgeted":
                page.emulate_media(media="print")
                page.set_viewport_size({"width": 680, "height": 960})  # A4, less its margins.
                assert page.evaluate("document.documentElement.scrollWidth") <= 680
                assert page.locator("#decision").bounding_box()["height"] < 480
                assert 2 <= page.pdf(format="A4").count(b"/Type /Page\n") <= 4
                page.emulate_media(media="screen")
    assert fetched == [(tmp_path / f"{name}.html").as_uri() for name in pages]
    assert complaints == []


def test_numbers_keep_three_digits():
    values = [0, 7, 0.012345, -2.5, 1234567.8, None, 3e-9]
    assert list(map(number, values)) == ["0", "7", "0.0123", "−2.50", "1,234,568", "–", "3.00e-09"]
    assert estimate({"estimate": 0.012345, "low": 0.008, "high": 0.017}, signed=True) == "+0.0123"
    assert estimate({"estimate": -1234.5, "low": -1500, "high": -900}) == "−1,234"
    assert list(map(percent, [0, 0.004, 0.5, 0.996])) == ["0%", "0.4%", "50%", "99.6%"]


def test_an_axis_has_round_ticks_and_one_wild_interval_does_not_squash_it():
    assert Axis(-0.3, 4.1).ticks == [0, 1, 2, 3, 4]
    assert Axis(10, 30).place(15) == 25
    headline, wild = (
        {"estimate": 2, "low": 1, "high": 3},
        {"estimate": 1e9, "low": None, "high": None},
    )
    axis = interval_axis([headline, wild], zero=True)
    assert axis.holds(0) and axis.high < 10
