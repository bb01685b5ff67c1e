"""The manual's code runs, and prints what the manual says.

| Block | In the test |
|---|---|
| `python`, `sh` | Runs. `backtrail serve` keeps running until the end of the page |
| `text`, straight after one of those | Each line is in its output, but `...`, which marks a cut |
| Any with `title="PATH"` | Is saved to that file |
| Others, such as `console` | Nothing |

Each page starts in a folder with the files of the first tutorial. With `REFRESH_DOCS=1` the quoted
lines are rewritten from the output; then read the sentences around them.
"""

import re
import shutil
from contextlib import chdir
from pathlib import Path

import duckdb
import pytest

import backtrail as bt
from scripts.docs import reference
from tests.docs.pages import follow, is_like

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
FIRST, AB_TEST = DOCS / "tutorials" / "first-policy.md", DOCS / "tutorials" / "ab-test.md"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
WITH_CODE = [page for page in PAGES if re.search(r"(?m)^```(python|sh)$", page.read_text("utf-8"))]


def name(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


@pytest.fixture(scope="module")
def first_tutorial(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("first")):
        return folder, follow(FIRST)


@pytest.mark.parametrize("page", [p for p in WITH_CODE if p not in (FIRST, AB_TEST)], ids=name)
def test_a_page_can_be_followed(page, first_tutorial, tmp_path, monkeypatch):
    folder, outputs = first_tutorial
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    follow(page, outputs)


def test_hillstroms_file_becomes_sql_and_the_readmes_result(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(data / "trials" / "hillstrom.csv.gz", tmp_path)
    follow(AB_TEST)

    database = duckdb.connect()
    database.execute("CREATE TABLE rows AS SELECT * EXCLUDE (segment) FROM 'hillstrom.csv.gz'")
    chosen = database.sql(Path("mailing.sql").read_text()).to_arrow_table()["segment"].to_pylist()
    acted = bt.load("mailing").act(database.table("rows").to_arrow_table())
    assert chosen == acted["segment"].to_pylist()
    assert 0.57 < 1 - chosen.count("No E-Mail") / len(chosen) <= 0.6
    assert "Better: use this policy" in Path("report.html").read_text(encoding="utf-8")
    result = re.search(r"```text\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    assert set(result.splitlines()) <= set(AB_TEST.read_text("utf-8").splitlines())


def test_a_quote_may_differ_only_by_rounding():
    assert is_like("difference  18.8 (10.4 to 26.3)", "difference 18.9 (10.2 to 26.4)")
    assert not is_like("difference  18.8 (10.4 to 26.3)", "difference 18.8 (8.0 to 26.3)")
    assert not is_like("Verdict: better", "Verdict: unclear")


@pytest.mark.parametrize("page", reference.PAGES, ids=name)
def test_generated_tables_are_current(page):
    is_current = page.read_text("utf-8") == reference.current(page)
    assert is_current, "Run `python -m scripts.docs.reference`."


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
