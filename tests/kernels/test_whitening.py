"""Effects that follow their hyperparameters: the change of variables is exact, and the stand-ins whiten."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import LARGEST_Z
from kernels.joint_distribution import largest_z, with_fault

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.carried_hmc import CarriedHamiltonian
from bayesdsl.kernels.hmc import Hamiltonian
from bayesdsl.kernels.whitened_hmc import WhitenedHamiltonian
from bayesdsl.numerics.arrays import float64
from bayesdsl.program.program import Program
from bayesdsl.program.whitening import Whitening

RNG = np.random.default_rng(0)
PERSON, ITEM, REGION = np.arange(320) % 20, np.arange(320) // 20, np.arange(320) % 20 % 3
X, BASIS = RNG.normal(size=320), RNG.normal(size=(320, 5))
Y = RNG.normal(size=320) + np.sin(PERSON) + np.cos(ITEM) + np.cos(PERSON) * X


def scale(name="scale"):
    return bd.sample(name, dist.HalfNormal(1.0))


def centred():
    return bd.sample("a", dist.Normal(bd.sample("mean", dist.Normal(1.0, 2.0)), scale()), shape=20)[PERSON]


def non_centred():
    return bd.sample("slope", dist.Normal()) * X + scale() * bd.sample("a", dist.Normal(), shape=20)[PERSON]


def nested():
    region = bd.sample("region", dist.Normal(bd.sample("mean", dist.Normal()), scale("between")), shape=3)
    return bd.sample("a", dist.Normal(region[REGION[:20]], scale()), shape=20)[PERSON]


def basis():
    weights = jnp.exp(-scale() * np.arange(5.0))
    return bd.sample("mean", dist.Normal()) + BASIS @ (weights * bd.sample("a", dist.Normal(), shape=5))


def root():
    first, second, lean = scale(), scale("second"), bd.sample("lean", dist.Normal())
    return jnp.array([[first, 0.0], [lean, second]])


def correlated():
    a = bd.sample("a", dist.MultivariateNormal(bd.sample("mean", dist.Normal(), shape=2), scale_tril=root()), shape=20)
    return a[PERSON, 0] + a[PERSON, 1] * X


def correlated_by_columns():
    a = root() @ bd.sample("a", dist.Normal(), shape=(2, 20))
    return bd.sample("mean", dist.Normal()) + a[0, PERSON] + a[1, PERSON] * X


def process():
    near = np.abs(np.arange(3.0) - np.arange(3.0)[:, None])
    return (jnp.linalg.cholesky(jnp.exp(-near / (1 + scale()))) @ bd.sample("a", dist.Normal(), shape=3))[REGION]


def crossed():
    return centred() + bd.sample("b", dist.Normal(0.0, scale("of items")), shape=16)[ITEM]


def other_families():
    slope = bd.sample("b", dist.LogNormal(0.0, scale("of items")), shape=16)
    return slope[ITEM] * bd.sample("a", dist.StudentT(3 + scale("freedom"), 0.0, scale()), shape=20)[PERSON]


GAUSSIAN = [centred, non_centred, nested, basis, correlated, correlated_by_columns, process, crossed]


def whitened(predictor):
    model = bd.model(lambda: bd.observe("y", dist.Normal(predictor(), 0.7), Y))()
    program = Program.of(model.statements)
    kernel = WhitenedHamiltonian.of(Whitening.of(program, list(program.sites)))
    start = {name: np.full(site.shape, 0.6) for name, site in program.sites.items()}
    with np.errstate(all="ignore"):
        point, stand_ins, _ = next(kernel.fit.starts([start]))
        return model, kernel, point, kernel.fit.named(kernel.fit.improved(stand_ins, point[None], 1))


@pytest.mark.slow
@pytest.mark.parametrize("predictor", [*GAUSSIAN, other_families])
def test_the_white_density_is_the_models_and_is_standard_normal_under_a_gaussian_likelihood(predictor):
    with float64():
        model, kernel, point, tuning = whitened(predictor)
        target, place = kernel.target, kernel.fit.whitening.place

        def flat(white):
            return jnp.concatenate([each.ravel() for each in target.sites(tuning, white).values()])

        @jax.jit
        def figures(white):
            own = bd.log_density(model)(target.sites(tuning, white)) + jnp.linalg.slogdet(jax.jacfwd(flat)(white))[1]
            back = target.unconstrained(tuning | target.sites(tuning, white))
            return own - target.given(tuning)(white), back, jax.grad(target.given(tuning))(white)

        other = point + np.random.default_rng(1).normal(size=point.size)
        (offset, _, slope), (elsewhere, back, _) = figures(point), figures(other)
        assert float(elsewhere) == pytest.approx(float(offset), abs=1e-7)
        np.testing.assert_allclose(back, other, atol=1e-8)
        on_host = target.sites(tuning, other, evaluate_on_host)
        np.testing.assert_allclose(np.concatenate([*on_host.values()], axis=None), flat(other), atol=1e-9)
        if predictor in GAUSSIAN:
            moved = np.r_[point[: place.start], other[place]]
            np.testing.assert_allclose(figures(moved)[2][place] - slope[place], (point - moved)[place], atol=1e-3)


def counts_in_a_funnel():
    a = bd.sample("a", dist.Normal(bd.sample("mean", dist.Normal()), scale()), shape=15)
    b = bd.sample("b", dist.Normal(0.0, scale("between")), shape=2)
    bd.sample("y", dist.Binomial(5, logits=a + b[np.arange(15) % 2]))


def any_stand_ins(whitening):
    found = []
    for stage in whitening.stages:
        linear, blocks, crossed = (node.shape for node in stage.stand_in)
        found += [np.full(linear, 0.3), np.full(blocks, 0.2) + np.eye(stage.width), np.full(crossed, 0.1)]
    return found


@dataclasses.dataclass(frozen=True)
class WithAnyStandIns(Hamiltonian):
    whitening: Whitening = None
    step_size: float = 0.3

    def init(self, chains):
        states = self.target.cleared(1, np.zeros(self.target.size), np.eye(self.target.size))
        tuning = {"step_size": np.array([self.step_size]), "curvature": np.array([3.0])}
        return [{}], states | self._first_tuning(1, is_placed=True) | tuning

    def step(self, values, state, random, adaptation_rate):
        if self.whitening:
            values = values | dict(zip(self.whitening.tuning, any_stand_ins(self.whitening), strict=True))
        return super().step(values, state, random, adaptation_rate)


@pytest.mark.slow
def test_whitened_hmc_keeps_the_joint_distribution_and_a_planted_fault_does_not():
    model = bd.model(counts_in_a_funnel)()
    with float64():
        whitening = Whitening.of(Program.of(model.statements, given=["y"]), ["mean", "scale", "a", "between", "b"])
        kernel = WithAnyStandIns(WhitenedHamiltonian.of(whitening).target, whitening=whitening)
        faulty = with_fault(kernel)
    z, moved = largest_z(model, [kernel])
    assert z < LARGEST_Z
    assert moved > 0.3
    assert largest_z(model, [faulty])[0] > LARGEST_Z


class CarriedWithAnyStandIns(CarriedHamiltonian):
    def init(self, chains):
        size = self.whole.size
        return [{}], self._started(np.zeros(size), any_stand_ins(self.fit.whitening), np.full(size, 0.5))[1]


@pytest.mark.slow
def test_carried_effects_keep_the_joint_distribution_and_a_planted_fault_does_not(monkeypatch):
    monkeypatch.setattr("bayesdsl.thresholds.WORK_TO_CARRY", 0)
    model = bd.model(counts_in_a_funnel)()
    with float64():
        whitening = Whitening.of(Program.of(model.statements, given=["y"]), ["mean", "scale", "a", "between", "b"])
        kernel = CarriedWithAnyStandIns.in_place_of(WhitenedHamiltonian.of(whitening))
        faulty = dataclasses.replace(kernel, metropolis=with_fault(kernel.metropolis))
    z, moved = largest_z(model, [kernel])
    assert z < LARGEST_Z
    assert moved > 0.3
    assert largest_z(model, [faulty])[0] > LARGEST_Z


@pytest.mark.slow
def test_a_field_with_no_prior_of_its_own_makes_room_as_its_conditional_mode_would():
    def model():
        level, field = bd.sample("level", dist.Normal()), bd.sample("field", dist.Flat(), shape=120)
        bd.factor("smooth", -(jnp.diff(field) ** 2).sum() - (field**2).sum() / 2)
        noise = bd.sample("noise", dist.Normal(), shape=120)
        bd.observe("y", dist.Normal(level + field + noise, 0.5), Y[:120])

    with float64(), np.errstate(all="ignore"):
        program = Program.of(bd.model(model)().statements)
        kernel = WhitenedHamiltonian.of(Whitening.of(program, list(program.sites)))
        point, stand_ins, _ = next(
            kernel.fit.starts([{name: np.zeros(site.shape) for name, site in program.sites.items()}])
        )
        tuning = kernel.fit.named(kernel.fit.improved(stand_ins, point[None], 1))
        old, new = (kernel.target.sites(tuning, point + k * np.eye(241)[0], evaluate_on_host) for k in (0, 1))
    # Level, field and noise share each residual by their precisions, which are 4 for the rows and 1 for either prior.
    rise = new["level"] - old["level"]
    for name in ("field", "noise"):
        assert np.sqrt(np.mean(((new[name] - old[name]) / rise + 4 / 9) ** 2)) < 0.01  # a dozen iterations
    assert rise == pytest.approx((1 + 120 * 4 / 9) ** -0.5, rel=0.02)


@pytest.mark.slow
def test_hmc_takes_few_steps_through_a_large_gaussian():
    """Plain leapfrogs would need a step of 0.2 in so many dimensions."""
    scales = np.geomspace(0.1, 10, 2000)

    def model():
        bd.factor("bell", -((bd.sample("x", dist.Flat(), shape=2000) / scales) ** 2).sum() / 2)

    fit = bd.fit(bd.model(model)(), seed=0)
    assert fit.steps[0].kind == "hmc"
    assert fit.steps[0].scale > 0.6
    assert float(((fit["x"] / scales) ** 2).mean()) == pytest.approx(1, abs=0.005)


def bare_funnel():
    bd.sample("y", dist.Normal(bd.sample("a", dist.Normal(0.0, jnp.exp(bd.sample("v", dist.Normal(-2.0, 1.0))))), 1.0))


@pytest.mark.slow
def test_paths_that_are_tried_again_keep_the_joint_distribution():
    model = bd.model(bare_funnel)()
    with float64():
        kernel = WithAnyStandIns(BlockTarget.of(Program.of(model.statements, given=["y"]), ["v", "a"]), step_size=0.4)
    z, moved = largest_z(model, [kernel])
    assert z < LARGEST_Z
    assert moved > largest_z(model, [kernel.for_many_chains()])[1] + 0.1
