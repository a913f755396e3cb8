import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.errors import FitWarning
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.graph.node import ordered
from bayesdsl.language import tracing
from bayesdsl.numerics.arrays import float64
from bayesdsl.planning import planner
from bayesdsl.program.initialize import StartFinder
from bayesdsl.program.program import Program
from bayesdsl.program.rolling import roll
from tests.checks import assert_moments, step_for
from tests.program.loops import COUNTS, LOOPS, SIZES, TURNS, X, Y

NAMES = [f"t{k}" for k in range(TURNS)]


def _model(name):
    return bd.model(LOOPS[name][0])()


def _log_density(factors, at):
    return sum(terms.sum() for terms in evaluate_on_host([factor.terms for factor in factors.values()], at))


@pytest.mark.parametrize("name", LOOPS)
def test_a_rolled_program_has_the_density_and_the_quantities_of_the_loop(name, monkeypatch):
    with float64():
        program, rolling = roll(Program.of(_model(name).statements))
        monkeypatch.setattr(tracing, "alike", lambda *_: [])  # so each statement is traced by itself
        written = _model(name).statements
        records, layout = rolling.recording(written.deterministics, ())
        assert program.sites.keys() == LOOPS[name][1]
        for point in StartFinder(program, {}).points:
            named = rolling.split(point)
            assert _log_density(program.factors, point) == pytest.approx(_log_density(written.factors, named), 1e-12)
            found = layout.split(dict(zip(records, evaluate_on_host(list(records.values()), point), strict=True)))
            for quantity, node in written.deterministics.items():
                np.testing.assert_allclose(found[quantity], evaluate_on_host([node], named)[0], 1e-12)


@bd.model
def regressions(turns):
    rng, s = np.random.default_rng(0), bd.sample("s", dist.HalfNormal(1))
    shared = sum(bd.sample(f"c{k}", dist.Normal(0, 1)) * rng.normal(size=3) for k in range(turns))
    for k in range(turns):
        n = 1 + k % 3
        a, b = bd.sample(f"a{k}", dist.Normal(k, s)), bd.sample(f"b{k}", dist.Normal(0, 1))
        bd.observe(f"y{k}", dist.Poisson(jnp.exp(a + b * ((k + 1 + np.arange(n)) % 3) + shared[:n])), rng.poisson(1, n))


def test_the_graphs_do_not_grow_with_the_turns():
    with float64():
        programs = [roll(Program.of(regressions(turns).statements))[0] for turns in (18, 36)]
    short, long = (len(ordered(factor.terms for factor in each.factors.values())) for each in programs)
    assert long <= short


def test_a_few_like_sites_and_the_scales_of_different_effects_stay_as_they_are():
    @bd.model
    def crossed():
        mean = sum(bd.sample(name, dist.Normal(0, 1)) * x for name, x in zip("abc", X, strict=False))
        for k in range(TURNS):
            effects = bd.sample(f"u{k}", dist.Normal(0, bd.sample(f"s{k}", dist.HalfNormal(1))), shape=20 + k)
            mean = mean + effects[:4]
        bd.observe("y", dist.Normal(mean, 1), Y[0])

    with float64():
        assert roll(Program.of(crossed().statements)) is None


def test_the_plan_is_that_of_the_vector_form_by_the_users_names():
    @bd.model
    def vector():
        a, p = bd.sample("a", dist.Gamma(2, 1)), np.arange(TURNS)
        bd.observe("y", dist.Binomial(5 + p, bd.sample("p", dist.Beta(a, 2), shape=TURNS)), p)

    plan = bd.plan(_model("chances"))
    assert [step.sites for step in plan.steps] == [("a",), tuple(f"p{k}" for k in range(TURNS))]
    assert [step.kernel.replace("p0...p5", "p") for step in plan.steps] == [s.kernel for s in bd.plan(vector()).steps]


def test_a_site_with_a_kernel_of_its_own_leaves_the_vector():
    plan = bd.plan(_model("rates"), {"r0": bd.kernels.Slice()})
    assert step_for(plan, "r0").reason == "asked for in kernels="
    assert step_for(plan, "r1").sites == ("r1", "r2", "r3", "r4", "r5")


def test_a_refusal_names_the_turn():
    with pytest.raises(bd.ModelError, match="init puts 'r3' outside its support"):
        bd.fit(_model("rates"), init={f"r{k}": -1.0 if k == 3 else 1.0 for k in range(TURNS)})


@pytest.mark.slow
def test_conjugate_turns_have_their_posteriors_and_keep_their_names(tmp_path):
    m, kept = _model("rates"), ["r0", "r2", "r5"]
    fit = bd.fit(m, seed=0, draws=1000, keep=kept, monitor=["r2"], init={"r4": 1.0})
    assert list(fit) == kept
    for k in (0, 2, 5):
        exact = stats.gamma(1 + k + (k > 0) * COUNTS[k, : SIZES[k]].sum(), scale=1 / (1 + k * SIZES[k]))
        assert_moments(fit[f"r{k}"].to_numpy(), exact.mean(), exact.std())
    fit.save(tmp_path / "fit.nc")
    longer, unbroken = (
        bd.fit(m, resume=bd.load(tmp_path / "fit.nc"), draws=100),
        bd.fit(m, seed=0, draws=1100, init={"r4": 1.0}),
    )
    np.testing.assert_array_equal(longer["r5"], unbroken["r5"])


@pytest.mark.slow
def test_two_chains_that_read_each_other_have_their_gaussian_posterior():
    @bd.model
    def coupled():
        u, v = 0.0, 1.0
        for t in range(TURNS + 1):
            u = bd.sample(f"u{t}", dist.Normal(0.5 * u - 0.4 * v, 1))
            v = bd.sample(f"v{t}", dist.Normal(0.6 * v + 0.3 * u, 0.5))
            bd.observe(f"y{t}", dist.Normal(bd.deterministic(f"sum{t}", u + v), 0.7), Y.ravel()[t])

    m = coupled()
    fit, names = bd.fit(m, seed=0), list(m.statements.sites)
    assert "..." in fit.steps[0].reason
    with float64():
        density, zero = bd.log_density(m), np.zeros(len(names))
        gradient = jax.grad(lambda x: density(dict(zip(names, x, strict=True))))
        slope, curvature = jax.jit(lambda x: (gradient(x), jax.jacfwd(gradient)(x)))(zero)
    covariance = np.linalg.inv(-np.asarray(curvature))
    draws = np.stack([fit[name] for name in names], axis=-1)
    assert_moments(draws, covariance @ np.asarray(slope), np.sqrt(covariance.diagonal()))
    np.testing.assert_allclose(fit["sum3"], fit["u3"] + fit["v3"])


@pytest.mark.slow
def test_a_fit_that_moved_each_site_by_itself_is_resumed(monkeypatch):
    m = _model("written_into_an_array")
    with monkeypatch.context() as patch:
        patch.setattr(planner, "roll", lambda *_: None)
        first = bd.fit(m, seed=0, draws=200)
    fit = bd.fit(m, resume=first, draws=800)
    assert [step.sites for step in fit.steps] == [tuple(NAMES)]
    np.testing.assert_array_equal(fit["t2"][:, :200], first["t2"])
    rows = Y.ravel()[np.arange(24) % (TURNS + 1) == 3]
    assert_moments(fit["t2"].to_numpy(), 2 * rows.sum() / (1 + 4 * rows.size), (1 + 4 * rows.size) ** -0.5)


@pytest.mark.slow
def test_labels_that_have_names_of_their_own_are_sorted_with_their_components():
    m = _model("labels")
    with pytest.warns(FitWarning, match="Label switching"):
        fit = bd.fit(m, seed=0)
    tidy = bd.relabel(m, fit, by="mu")
    assert (np.diff(tidy["mu"]) > 0).all()
    np.testing.assert_array_equal(tidy["mu"].isel(mu_dim_0=tidy["z3"]), fit["mu"].isel(mu_dim_0=fit["z3"]))
