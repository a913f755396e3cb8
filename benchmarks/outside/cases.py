"""What is run: each model, its data, its peer, and the sites on which the two are compared."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.outside import simulated
from benchmarks.outside.models import bugs, ecology, for_jags, gallery, meta_analysis, published, specialists
from benchmarks.posteriordb import read
from benchmarks.speed.cases import OURS
from benchmarks.speed.jobs import Data, Job

# A case's runs: the peer's chain, our default fit, and one long chain of ours.
PEER, ANSWER, RATE = "peer", "answer", "rate"

_PEER_WARMUP = 1000
_PEER_DRAWS = {"jags": 100_000, "numpyro": 4000, "r": 10_000}
_PEER_PATIENCE, _OUR_PATIENCE = 10.0, 30.0  # seconds
_OUR_DRAWS = 100_000


@dataclass(frozen=True)
class Case:
    function: Callable
    about: str
    compared: str
    """The names of the sites, with spaces between."""
    engine: str
    """The peer's."""
    peer: str
    file: str | None = None
    """The name of its data. Without one, they are simulated."""
    runs: tuple[str, ...] = (PEER, ANSWER)
    ordered_by: str | None = None

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(self.compared.split())

    def data(self, folders: Iterable[Path]) -> Data | None:
        """From the first of the folders that has them, if any does."""
        if self.file is None:
            return getattr(simulated, self.name)(np.random.default_rng(0))
        for folder in folders:
            if (folder / "data" / f"{self.file}.json.zip").exists():
                table = read(folder, self.file)
                arrays = {key: table[key] for key in inspect.signature(self.function).parameters}
                return {key: array if array.ndim else array.item() for key, array in arrays.items()}
        return None

    def job(self, run: str, seed: int, cpu_limit: int) -> Job:
        ours = f"{self.function.__module__}:{self.name}"
        shared = {"seed": seed, "cpu_limit": cpu_limit}
        if run == ANSWER:
            return Job(OURS, ours, None, stored=self.sites, **shared)
        if run == RATE:
            return Job(OURS, ours, _OUR_DRAWS, stored=self.sites, patience=_OUR_PATIENCE, **shared)
        homes = {"jags": for_jags.__name__, "r": Path(specialists.__file__).with_suffix(".R").as_posix()}
        # NumPyro stores every site, where the users of JAGS and R choose a few.
        model, stored = (ours, None) if self.engine == "numpyro" else (f"{homes[self.engine]}:{self.name}", self.sites)
        draws = _PEER_DRAWS[self.engine]
        return Job(
            self.engine, model, draws, _PEER_WARMUP, stored, median_start=False, patience=_PEER_PATIENCE, **shared
        )


def _jags(function: Callable, about: str, compared: str, **more) -> Case:
    return Case(function, about, compared, "jags", "JAGS", **more)


def _bugs(function: Callable, about: str, compared: str) -> Case:
    return _jags(function, about, compared, file=function.__name__)


def _numpyro(function: Callable, about: str, compared: str, file: str | None = None, **more) -> Case:
    return Case(function, about, compared, "numpyro", "NumPyro", file, **more)


def _package(function: Callable, about: str, compared: str, package: str) -> Case:
    return Case(function, about, compared, "r", package, runs=(PEER, RATE))


_ALL = (PEER, ANSWER, RATE)

SUITES = {
    "posteriordb": [
        _numpyro(published.accel_gp, "Gaussian processes for mean and sd", "a_mean a_sd length_sd", "mcycle_gp"),
        _numpyro(published.accel_splines, "Splines for mean and sd", "a_mean a_sd scale_mean", "mcycle_splines"),
        _numpyro(published.arma11, "ARMA series", "mu phi theta sigma", "arma"),
        _numpyro(published.bym2_offset_only, "Disease map of 1,921 areas", "a sigma rho", "traffic_accident_nyc"),
        _numpyro(published.dogs_hierarchical, "Avoidance learning", "a b", "dogs"),
        _numpyro(published.election88_full, "Multilevel logistic, 11,566 rows", "b sigma_state", "election88"),
        _numpyro(published.GLMM_Poisson, "Overdispersed Poisson trend", "a b sigma", "GLMM_Poisson_data"),
        _numpyro(published.gp_pois_regr, "Poisson Gaussian process", "rho alpha f", "gp_pois_regr"),
        _numpyro(published.hier_2pl, "Item response, 19,200 rows", "mu tau item", "sat"),
        _numpyro(published.hmm_drive_1, "Hidden Markov model", "phi lam", "bball_drive_event_1", ordered_by="phi"),
        _numpyro(published.irt_2pl, "Item response, 2,000 rows", "a b mean_b sd_a sd_b sd_ability", "irt_2pl"),
        _numpyro(published.kilpisjarvi, "Linear trend", "a b sigma", "kilpisjarvi_mod"),
        _numpyro(published.ldaK2, "Topic model", "", "three_men1"),
        _numpyro(published.lotka_volterra, "Predator and prey ODE", "rates first sigma", "hudson_lynx_hare"),
        _numpyro(published.lsat_persons, "Rasch model", "difficulty b", "lsat_data"),
        _numpyro(published.Mh, "Closed population", "omega p sigma", "Mh_data"),
        _numpyro(published.normal_mixture_k, "Mixture of five Normals", "w mu sigma", "normal_5", ordered_by="mu"),
        _numpyro(published.pilots, "Crossed effects", "sigma sigma_group sigma_scenario", "pilots"),
    ],
    "bugs": [
        _bugs(bugs.air, "Measurement error", "theta exposure"),
        _bugs(bugs.asia, "Expert system", "smoker cancer bronchitis tuberculosis xray"),
        _bugs(bugs.beetles, "Dose response", "a b"),
        _bugs(bugs.biops, "Latent classes", "p reading"),
        _bugs(bugs.birats, "Growth lines", "mu spread sigma"),
        _bugs(bugs.bones, "Graded responses", "age"),
        _bugs(bugs.cervix, "Misclassified exposure", "a b q phi"),
        _bugs(bugs.dyes, "Variance components", "mu between within"),
        _bugs(bugs.epil, "Repeated counts", "b sigma"),
        _bugs(bugs.eyes, "Mixture of two Normals", "p low gap sigma"),
        _bugs(bugs.hearts, "Cure mixture", "alpha delta"),
        _bugs(bugs.ice, "Smooth cohort effects", "sigma log_risk"),
        _bugs(bugs.inhaler, "Ordinal crossover trial", "b cuts sigma"),
        _bugs(bugs.leuk, "Cox regression", "b"),
        _bugs(bugs.line, "Straight line", "a b sigma"),
        _bugs(bugs.litters, "Truncated Beta-Binomial", "mu theta"),
        _bugs(bugs.lsat, "Rasch model", "difficulty b"),
        _bugs(bugs.mice, "Censored Weibull", "b shape"),
        _bugs(bugs.orange, "Nonlinear growth", "mu spread sigma"),
        _bugs(bugs.pigs, "Pedigree", "q Ian"),
        _bugs(bugs.pump, "Gamma-Poisson", "alpha beta"),
        _bugs(bugs.rats, "Growth lines", "a_mean b_mean a_sd b_sd sigma"),
        _bugs(bugs.seeds, "Logistic random effects", "b sigma"),
    ],
    "applied": [
        _jags(ecology.n_mixture, "N-mixture, 40 sites by 3 visits", "abundance p total", runs=_ALL),
        _jags(ecology.occupancy, "Occupancy, 200 sites by 4 visits", "a b occupied", runs=_ALL),
        _jags(ecology.jolly_seber, "Jolly-Seber, 300 rows by 7 occasions", "phi p entry total", runs=_ALL),
        _jags(ecology.spatial_capture, "Spatial capture-recapture, 100 rows by 25 traps", "p0 sigma total"),
        _jags(ecology.dynamic_occupancy, "Dynamic occupancy, 100 sites by 8 seasons", "psi stay settle p occupied"),
        _jags(ecology.gompertz, "Population counts, 50 years", "growth memory sigma"),
        _jags(meta_analysis.network, "Network meta-analysis, 30 trials", "d tau"),
        _jags(meta_analysis.diagnostic, "Bivariate meta-analysis, 25 studies", "mu covariance"),
    ],
    "gallery": [
        _numpyro(gallery.annotation, "Dawid-Skene, 150 items by 5 raters", "sorted_shares"),
        _numpyro(gallery.baseball, "Beta-Binomial, 18 players", "mean log_weight skill"),
        _numpyro(gallery.capture_recapture, "Cormack-Jolly-Seber, 7 occasions", "survival recapture"),
        _numpyro(gallery.gp, "Gaussian process, 25 points", "logs"),
        _numpyro(gallery.hmm_enum, "Hidden Markov model, 20 sequences", "loudness"),
        _numpyro(gallery.horseshoe_regression, "Horseshoe, 100 x 32", "b precision"),
        _numpyro(gallery.stochastic_volatility, "Student-t returns, 500 days", "step nu"),
        _numpyro(gallery.ucbadmit, "Correlated slopes in a logit, 12 rows", "mu sigma L"),
    ],
    "specialists": [
        _package(specialists.clusters, "Multivariate Normal mixture, 2,000 x 4", "centres", "bayesm"),
        _package(specialists.slopes, "Five correlated slopes in 300 groups", "mu variances", "bayesm"),
        _package(specialists.volatility, "Stochastic volatility, 2,000 days", "mu phi sigma", "stochvol"),
        _package(specialists.items, "Probit item response, 1,000 x 30", "difficulty slope", "MCMCpack"),
        _package(specialists.factors, "Factor analysis, 1,000 x 12", "unique common", "MCMCpack"),
        _package(specialists.conjoint, "Hierarchical multinomial logit, 300 people", "mu variances", "bayesm"),
    ],
}

CASES = {case.name: case for cases in SUITES.values() for case in cases}
