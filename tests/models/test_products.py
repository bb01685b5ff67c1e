import jax
import jax.numpy as jnp
import numpy as np
import pytest

from backtrail.models.products import product
from tests.training.compiling import quick_compilation  # noqa: F401


@pytest.mark.parametrize("leading", [(), (7,), (3, 5)])
@pytest.mark.parametrize("shape", [(0, 40), (3, 40), (40, 1), (40, 2), (40, 9), (5, 5), (40, 40)])
def test_gradients_are_those_of_a_matrix_product(leading, shape):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(*leading, shape[0])).astype(np.float32)
    weight = rng.normal(size=shape).astype(np.float32)
    slope = rng.normal(size=(*leading, shape[1])).astype(np.float32)

    value, backward = jax.vjp(product, x, weight)
    by_x, by_weight = backward(slope)

    rows = list(range(len(leading)))
    np.testing.assert_allclose(value, x @ weight, atol=1e-4)
    np.testing.assert_allclose(by_x, slope @ weight.T, atol=1e-4)
    np.testing.assert_allclose(by_weight, np.tensordot(x, slope, (rows, rows)), atol=1e-4)


def test_a_gradient_can_be_mapped_over_rows_and_differentiated_again():
    """A penalty on each row's gradient: d/dx sum(x W) is W's row sums, whatever x is."""
    weight = np.array([[1.0, 2.0], [3.0, 4.0]], np.float32)

    def penalty(weight):
        slopes = jax.vmap(jax.grad(lambda x: product(x, weight).sum()))(jnp.ones((5, 2)))
        return (slopes**2).sum()

    np.testing.assert_allclose(jax.grad(penalty)(weight), [[30, 30], [70, 70]])
