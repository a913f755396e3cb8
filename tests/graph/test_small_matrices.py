"""Short vectors and their matrices are handled once a label, and many small blocks side by side."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph.elimination import gaussian_step
from bayesdsl.graph.evaluate import evaluate, evaluate_on_host
from bayesdsl.graph.matrix import Matrix
from bayesdsl.graph.node import ordered, variable
from bayesdsl.numerics.arrays import float64
from bayesdsl.program.conditionals import conjugate, gaussian
from bayesdsl.program.conditionals.gaussian import NOISE
from bayesdsl.program.program import Program

RNG = np.random.default_rng(0)
ROWS, SIZE = 90, 3
Y = RNG.normal(size=(ROWS, SIZE))
SEEN = np.arange(ROWS) % 7 > 0


def mixture(role, classes, labels=None, y=Y):
    mean = bd.sample("mean", dist.Normal(0.0, 2.0), shape=(classes, SIZE))
    family = dist.Wishart if role == "precision_matrix" else dist.InverseWishart
    matrix = bd.sample("matrix", family(5.0, scale_matrix=np.eye(SIZE)), shape=classes)
    z = bd.sample("z", dist.Categorical(np.ones(classes) / classes), shape=ROWS) if labels is None else labels
    bd.observe("y", dist.MultivariateNormal(mean[z], **{role: matrix[z]}).mask(SEEN), y)


@pytest.mark.parametrize(
    ("role", "classes", "is_known", "gap"),
    [("covariance_matrix", 3, False, 0), ("precision_matrix", 20, False, 0), ("covariance_matrix", 4, True, 0),
     ("covariance_matrix", 3, False, 1e7)],
)  # fmt: skip
def test_a_mixture_has_its_textbook_conditionals_with_no_factorisation_by_row(role, classes, is_known, gap):
    z = RNG.integers(0, classes - 1, ROWS)  # the last class is empty
    mean, y = RNG.normal(size=(classes, SIZE)) + gap * np.arange(classes)[:, None], Y + gap * z[:, None]
    matrix = stats.wishart(6, np.eye(SIZE)).rvs(classes, random_state=0)
    precision = matrix if role == "precision_matrix" else np.linalg.inv(matrix)
    at, groups = {"mean": mean, "matrix": matrix, "z": z}, [y[(z == k) & SEEN] for k in range(classes)]
    with float64():
        model = bd.model(lambda: mixture(role, classes, z if is_known else None, y))()
        program = Program.of(model.statements)
        block, wishart = gaussian.derive(program, ["mean"], []), conjugate.derive(program, "matrix")
        roots = [program.factors["y"].terms, block.drawn["mean"], block.log_determinant, *wishart.parameters]
        terms, centre, log_determinant, freedom, squares = evaluate_on_host(roots, at | {NOISE: np.zeros(mean.size)})
    assert max(node.size for node in ordered(roots) if node.op == "triangular_solve") <= classes * SIZE**2
    by_class = np.array([law.logpdf(y) for law in map(stats.multivariate_normal, mean, np.linalg.inv(precision))])
    np.testing.assert_allclose(terms, SEEN * by_class[z, np.arange(ROWS)])
    posterior = [np.eye(SIZE) / 4 + len(rows) * own for rows, own in zip(groups, precision, strict=True)]
    pulls = [own @ rows.sum(axis=0) for rows, own in zip(groups, precision, strict=True)]
    np.testing.assert_allclose(centre, list(map(np.linalg.solve, posterior, pulls)), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(log_determinant, np.linalg.slogdet(posterior).logabsdet.sum())
    np.testing.assert_allclose(freedom, [5 + len(rows) for rows in groups])
    scatter = [(rows - own).T @ (rows - own) for rows, own in zip(groups, mean, strict=True)]
    np.testing.assert_allclose(squares, np.eye(SIZE) + scatter, atol=1e-6)


@pytest.mark.parametrize("df", [None, 4.0])
def test_the_density_of_many_vectors_and_its_gradient(df):
    def model():
        mean, scale = bd.sample("mean", dist.Flat(), shape=SIZE), bd.sample("scale", dist.Flat(), shape=SIZE)
        tril = jnp.exp(scale)[:, None] * np.tril(np.ones((SIZE, SIZE)))
        law = dist.MultivariateStudentT(df, mean, tril) if df else dist.MultivariateNormal(mean, scale_tril=tril)
        bd.observe("y", law, Y)

    def exact(x):
        tril = np.exp(x[SIZE:])[:, None] * np.tril(np.ones((SIZE, SIZE)))
        return stats.multivariate_t(x[:SIZE], tril @ tril.T, df or np.inf).logpdf(Y).sum()

    x = RNG.normal(size=2 * SIZE)
    with float64():
        density = Program.of(bd.model(model)().statements).conditional(["mean", "scale"])
        scored = jax.jit(jax.value_and_grad(lambda x: evaluate([density], {"mean": x[:SIZE], "scale": x[SIZE:]})[0]))
        (value, slope), (at_zero, _) = scored(x), scored(0 * x)
    np.testing.assert_allclose(float(value) - float(at_zero), exact(x) - exact(0 * x))
    np.testing.assert_allclose(slope, [(exact(x + h) - exact(x - h)) / 2e-6 for h in 1e-6 * np.eye(len(x))], rtol=1e-5)


@pytest.mark.parametrize(("sizes", "border"), [([4] * 30, 0), ([3, 4, 4, 2] * 10, 2), ([9] * 10, 1)])
def test_a_draw_by_blocks_has_the_mean_and_the_covariance_of_the_dense_one(sizes, border):
    filled = linalg.block_diag(*(np.ones((size, size)) for size in sizes), np.ones((border, border)))
    size, order = len(filled), RNG.permutation(len(filled))
    filled[size - border :] = filled[:, size - border :] = 1
    half = RNG.normal(size=filled.shape)
    precision = (filled * (half + half.T) + 30 * np.eye(size))[order][:, order]
    rows, columns = precision.nonzero()
    values = {"entries": precision[rows, columns], "gradient": RNG.normal(size=size)}
    with float64():
        matrix = Matrix.of(rows, columns, variable("entries", rows.shape), precision.shape)
        roots = gaussian_step(matrix, variable("gradient", (size,)), variable("noise", (size,)), 100)
        noises = np.eye(size + 1, size)
        steps, logs = map(np.asarray, jax.jit(jax.vmap(lambda z: evaluate(roots, values | {"noise": z})))(noises))
        on_host = evaluate_on_host(roots, values | {"noise": noises[0]})[0]
    assert any(node.op == "blocks" for node in ordered(roots))
    np.testing.assert_allclose(on_host, steps[0], atol=1e-12)
    np.testing.assert_allclose(steps[-1], np.linalg.solve(precision, values["gradient"]), atol=1e-12)
    spread = steps[:-1] - steps[-1]
    np.testing.assert_allclose(spread.T @ spread, np.linalg.inv(precision), atol=1e-12)
    np.testing.assert_allclose(logs, np.linalg.slogdet(precision).logabsdet)


def test_rows_with_a_scale_for_each_group_are_reduced_to_a_few():
    group = RNG.permutation(np.repeat(np.arange(8), [400, 1, 1, 2, 3, 4, 90, 300]))
    x, y = RNG.normal(size=group.size), 1e4 + RNG.normal(size=group.size)

    @bd.model
    def lines():
        b, variance = bd.sample("b", dist.Flat(), shape=(8, 2)), bd.sample("variance", dist.InverseGamma(2, 3), shape=8)
        bd.observe("y", dist.Normal(b[group, 0] + b[group, 1] * x, jnp.sqrt(variance[group])), y)

    at = {"b": RNG.normal([1e4, 0], size=(8, 2)), "variance": RNG.uniform(0.5, 2, 8)}
    squares = (y - at["b"][group, 0] - at["b"][group, 1] * x) ** 2
    with float64():
        program = Program.of(lines().statements)
        roots = [conjugate.derive(program, "variance").parameters[1], program.conditional(["b"])]
        rate, density = evaluate_on_host(roots, at)
    assert max(node.size for node in ordered(roots)) < 100
    np.testing.assert_allclose(rate, 3 + np.bincount(group, squares) / 2, rtol=1e-9)
    np.testing.assert_allclose(density, -(squares / at["variance"][group]).sum() / 2, rtol=1e-9)
