import json
import socket
import sys

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

import backtrail as bt
from backtrail.serving.options import ServeOptions
from backtrail.serving.server import bind
from tests.policy.examples import example_policy, fixed_policy
from tests.serving.conftest import running

ROW = {"x": 1.5, "member": True, "place": [0, 1], "plan": "free", "town": "t1"}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log")


@pytest.fixture(scope="module")
def client(log):
    with running(example_policy("gru"), log=str(log), max_rows=5, max_body="100KB") as client:
        yield client


@pytest.mark.parametrize(
    ("route", "body", "status", "field"),
    [
        ("act", "", 400, "body"),
        ("act", '{"rows": [', 400, "body"),
        ("act", "[" * 5000, 400, "body"),
        ("act", '{"rows": [{"plan": "\\ud800"}]}', 400, "body"),
        ("act", [ROW], 422, "body"),
        ("act", {}, 422, "rows"),
        ("act", {"row": [ROW]}, 422, "row"),
        ("act", {"rows": [3]}, 422, "rows"),
        ("act", {"rows": [ROW] * 6}, 413, "rows"),
        ("act", {"rows": [ROW | {"plan": "x" * 200_000}]}, 413, "body"),
        ("act", {"rows": [{}]}, 422, "x"),
        ("act", {"rows": [ROW | {"x": "much"}]}, 422, "x"),
        ("act", {"rows": [ROW | {"x": float("inf")}]}, 422, "x"),
        ("act", {"rows": [ROW | {"x": 10**400}]}, 422, "x"),
        ("act", {"rows": [ROW | {"place": [1e300, 0]}]}, 422, "place"),
        ("act", {"rows": [ROW | {"place": [1]}]}, 422, "place"),
        ("act", {"rows": [ROW | {"member": 2}]}, 422, "member"),
        ("act", {"rows": [ROW | {"plan": ["free"]}]}, 422, "plan"),
        ("act", {"rows": [ROW | {"allowed": ["z"]}]}, 422, "allowed"),
        ("act", {"rows": [ROW | {"user": {"id": 1}}]}, 422, "user"),
        ("reward", {"reward": 1}, 422, "id"),
        ("reward", {"id": "nothing", "reward": 1}, 404, "id"),
        ("reward", {"id": "1", "reward": "1"}, 422, "reward"),
        ("reward", {"id": "1", "reward": float("nan")}, 422, "reward"),
        ("reward", {"id": "1", "reward": 1, "terminated": "soon"}, 422, "terminated"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused_by_field(client, route, body, status, field):
    answer = client.post(route, content=body if isinstance(body, str) else json.dumps(body))
    assert (answer.status_code, answer.json()["field"]) == (status, field)
    assert field in answer.json()["error"]


def test_every_answer_is_json(client):
    for method, path, status in (
        ("GET", "/nowhere", 404),
        ("POST", "/act/", 404),
        ("GET", "/act", 405),
    ):
        answer = client.request(method, path)
        assert (answer.status_code, "POST /act" in answer.json()["error"]) == (status, True)
    assert client.post("/act", content=iter([b" " * 60_000] * 2)).json()["field"] == "body"
    assert client.get("/health").json()["status"] == "ok"


def test_the_schema_is_this_policys_and_its_page_needs_no_other_host(client):
    schema = client.get("/openapi.json").json()
    row = schema["components"]["schemas"]["Row"]
    assert row["required"] == list(ROW)
    assert row["properties"]["plan"]["examples"] == ["free", "paid"]
    assert row["properties"]["place"]["maxItems"] == 2
    body = schema["paths"]["/act"]["post"]["requestBody"]["content"]["application/json"]
    assert len(client.act(*body["schema"]["examples"][0]["rows"])) == 1
    page = client.get("/docs").text
    assert "://" not in page
    assert client.get(page.split('<script src="')[1].split('"')[0]).status_code == 200


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@pytest.mark.parametrize("route", ["/act", "/reward"])
def test_schemathesis_finds_no_server_error(client, log, route, mode):
    schema = schemathesis.openapi.from_dict(client.get("/openapi.json").json())
    checks = [not_a_server_error, status_code_conformance, response_schema_conformance]

    @settings(max_examples=15)
    @given(schema[route]["POST"].as_strategy(generation_mode=mode))
    def attempt(case):
        answer = case.call(base_url=str(client.base_url), proxies={"http": ""})
        case.validate_response(answer, checks=checks)

    attempt()
    client.act(ROW)
    assert bt.read(log).rows == client.metric("decisions_total")


def test_whatever_is_accepted_leaves_the_log_readable(client, log):
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
    values = scalars | st.lists(scalars, max_size=3) | st.sampled_from(["yes", "NA", "[1, 2]", "a"])

    @settings(max_examples=150)
    @given(st.sampled_from([*ROW, "user", "allowed"]), values)
    def attempt(field, value):
        answer = client.post("/act", content=json.dumps({"rows": [ROW | {field: value}]}))
        assert answer.status_code == 200 or answer.json()["field"] == field

    attempt()
    logs = bt.read(log)
    assert logs.rows == client.metric("decisions_total")
    assert [f.kind for f in logs.spec.features] == [
        "number",
        "boolean",
        "vector",
        "category",
        "category",
    ]


def test_a_token_guards_all_but_health(serve, monkeypatch):
    monkeypatch.setenv("BACKTRAIL_TOKEN", "sesame")
    client, body = serve(fixed_policy([0, 1, 2])), {"rows": [{"x": 1}]}
    for wrong in ("", "Bearer", "Bearer sesam", "sesame", "Basic ?"):
        answer = client.post("/act", json=body, headers={"Authorization": wrong})
        assert (answer.status_code, answer.json()["field"]) == (401, "Authorization")
    statuses = [client.get(path).status_code for path in ("/metrics", "/openapi.json", "/health")]
    assert statuses == [401, 401, 200]
    assert client.post("/act", json=body, headers={"Authorization": "Bearer sesame"}).is_success
    assert client.get("/docs", auth=("anyone", "sesame")).is_success


def test_a_page_of_another_site_cannot_post(client):
    answer = client.post("/act", json={"rows": [ROW]}, headers={"Sec-Fetch-Site": "cross-site"})
    assert answer.status_code == 403


def test_a_server_that_cannot_start_says_why(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("BACKTRAIL_TOKEN", raising=False)
    fixed_policy([0, 1, 2]).save(policy := tmp_path / "policy")

    def refusal(*arguments):
        outcome = cli("serve", *arguments)
        assert outcome.status == 2
        return outcome.err

    assert "needs a token" in refusal(policy, "--host", "0.0.0.0")
    assert "nothing" in refusal(tmp_path / "nothing", "--port", 0)
    (tmp_path / "backtrail.toml").touch()
    assert "no live policy yet" in refusal(tmp_path, "--port", 0)
    assert "--log takes a folder" in refusal(
        policy, "--port", 0, "--log", tmp_path / "backtrail.toml"
    )
    with bind(ServeOptions(port=0)) as taken:
        assert taken.getsockname()[0] == "127.0.0.1" and taken.family == socket.AF_INET
        taken.listen()
        assert "Choose another" in refusal(policy, "--port", taken.getsockname()[1])
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "'.[serve]'" in refusal(policy, "--port", 0)
