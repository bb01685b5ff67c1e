import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from backtrail.policy.tabulated import Tabulated
from backtrail.regression import AdditiveModel, Forest, Lookup


def random_forest(rng, columns, splits, terms):
    """Thresholds lie on a coarse grid, as rows do, so that many rows meet them exactly."""
    roots, left, right = [], [], []
    for _ in range(rng.integers(1, 4)):
        roots.append(len(left))
        leaves, left, right = [len(left)], [*left, len(left)], [*right, len(left)]
        for _ in range(rng.integers(splits + 1)):
            node, new = leaves.pop(rng.integers(len(leaves))), [len(left), len(left) + 1]
            left[node], right[node] = new
            leaves, left, right = leaves + new, left + new, right + new
    return Forest(
        roots=np.array(roots),
        column=rng.integers(columns, size=len(left)),
        threshold=rng.normal(size=len(left)).round(1).astype(np.float32),
        left=np.array(left),
        right=np.array(right),
        value=rng.normal(size=(len(left), terms)),
        loadings=rng.normal(size=(terms, 3)),
    )


@given(
    seed=st.integers(0, 10**6),
    rows=st.sampled_from([0, 1, 7, 3000]),
    splits=st.sampled_from([0, 3, 20, 90]),
    terms=st.sampled_from([1, 3, 9]),
)
def test_tables_give_what_walking_the_trees_gives(seed, rows, splits, terms):
    rng = np.random.default_rng(seed)
    lookups = tuple(
        Lookup(
            int(rng.integers(2)), rng.normal(size=rng.integers(1, 6)).round(1).astype(np.float32)
        )
        for _ in range(3)
    )
    forests = (random_forest(rng, 5, splits, terms), random_forest(rng, 5, 3, 1))
    linear = rng.normal(size=(5, 3)) * rng.integers(2, size=(5, 1))
    model = AdditiveModel(rng.normal(size=3), linear, forests, lookups)
    numbers = rng.normal(size=(rows, 2)).round(1).astype(np.float32)
    categories = rng.integers(8, size=(rows, 2), dtype=np.int32)
    np.testing.assert_allclose(
        Tabulated(model)(numbers, categories), model(numbers, categories), atol=1e-12
    )
