import pytest

from backtrail import Evaluation

REPORT = Evaluation.report


@pytest.fixture(scope="module", autouse=True)
def without_reports():
    """Explaining a policy for its report takes half of a run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Evaluation, "report", lambda *_: None)
        yield


@pytest.fixture
def with_reports(monkeypatch):
    monkeypatch.setattr(Evaluation, "report", REPORT)
