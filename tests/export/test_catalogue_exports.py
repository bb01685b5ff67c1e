import numpy as np
import onnxruntime
import pandas as pd
import pytest

from backtrail.policy import Component, Policy, Regression, Subpolicy, Tower, Towers, WeightedSum
from backtrail.regression import AdditiveModel
from backtrail.regression.forest import grow_tree
from backtrail.spec import PolicyError
from tests.policy import catalogues
from tests.policy.catalogues import ITEMS, NEWER, Closest

ROWS = pd.DataFrame({"taste": np.array([-1.5, -0.1, 0.1, 0.9], np.float32)})


def everything():
    """Trees and layers in a sum, at a price, beside a user's scorer and a clone, exploring."""
    coding, rng = catalogues.coding(), np.random.default_rng(0)
    tree = grow_tree(rng.normal(size=(50, 1)), rng.normal(size=(50, 3)), max_depth=3)
    trees = Tower(AdditiveModel(np.zeros(3), np.zeros((1, 3)), (tree,)))
    first = AdditiveModel(rng.normal(size=4), rng.normal(size=(1, 4)))
    network = Tower(first, ((rng.normal(size=(4, 3)), rng.normal(size=3)),))
    parts = catalogues.towers(coding), Towers(network, trees, rng.normal(size=(3, 3)))
    by_label = Regression.constant([0.3, -0.2, 0.1], coding)
    components = (
        Component(
            WeightedSum((1.0, 0.2), parts), 0.5, offsets=Regression.constant([0, -1, 0], coding)
        ),
        Component(Closest(1.0), 0.3),
        Component(by_label, 0.2, sample=True),
    )
    return catalogues.policy().replace(subpolicies={"default": Subpolicy(coding, components, 0.2)})


def chances(policy, rows):
    return policy.act(rows, probabilities=True).filter(regex="^p_").to_numpy()


def run(path, items, **more):
    items = pd.DataFrame(items).astype({"sweetness": np.float32})
    feed = {f"candidates.{name}": items[name].to_numpy() for name in items}
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {"taste": ROWS.taste.to_numpy()} | feed | more)
    return {own.name: value for own, value in zip(session.get_outputs(), outputs, strict=True)}


def test_onnx_takes_the_candidates(tmp_path):
    described = catalogues.policy().export_onnx(path := tmp_path / "policy.onnx")
    assert [*described["inputs"]] == ["candidates.item", "candidates.sweetness", "candidates.brand"]
    assert run(path, ITEMS)["action"].tolist() == ["lemon", "bread", "bread", "cake"]
    assert run(path, NEWER)["action"].tolist() == ["lemon", "bread", "bread", "honey"]
    assert run(path, NEWER[:1])["probabilities"].tolist() == [[1]] * 4


def test_onnx_has_the_chances_of_act_among_any_candidates(tmp_path):
    policy = everything()
    policy.export_onnx(path := tmp_path / "policy.onnx", mask=True)
    for items in (ITEMS, NEWER, [*NEWER, ITEMS[2]]):
        allowed = np.arange(len(items)) != np.arange(4)[:, None]
        names = np.array([item["item"] for item in items])
        rows = ROWS.assign(allowed=[names[mask].tolist() for mask in allowed])
        answer = run(path, items, allowed=allowed)
        expected = chances(policy.with_action_table(items), rows)
        np.testing.assert_allclose(answer["probabilities"], expected, atol=1e-5)
        assert answer["action"].tolist() == names[answer["action_index"]].tolist()


def test_onnx_takes_whole_numbers_as_labels_and_explores_without_a_mask(tmp_path):
    items = [item | {"item": number} for number, item in enumerate(NEWER * 2, 7)]
    policy = everything().with_action_table(items[:2])
    policy.export_onnx(path := tmp_path / "policy.onnx")
    answer = run(path, items)
    expected = chances(policy.with_action_table(items), ROWS)
    np.testing.assert_allclose(answer["probabilities"], expected, atol=1e-5)
    assert answer["action"].tolist() == (7 + answer["action_index"]).tolist()


def test_pytorch_chooses_among_the_policys_table():
    pytest.importorskip("torch")
    policy = everything().with_action_table(NEWER)
    module = policy.to_torch()
    outputs, _ = module(module.encode(ROWS.to_dict("records")))
    np.testing.assert_allclose(outputs["probabilities"], chances(policy, ROWS), atol=1e-5)


def test_sql_refuses_a_scorer_of_features_and_not_a_constant():
    with pytest.raises(PolicyError, match="chooses among the rows of an action table"):
        catalogues.policy().export_sql()
    constant = Regression.constant([0, 1, 0], coding := catalogues.coding())
    assert "'bread'" in Policy.of(coding, constant).export_sql()
