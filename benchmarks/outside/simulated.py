"""Data for the models that have no file. Each function has the name of its model."""

import numpy as np
from numpy.random import Generator
from scipy.signal import lfilter
from scipy.special import expit

from benchmarks.speed.jobs import Data


def _padded(captures: np.ndarray, rows: int) -> np.ndarray:
    """The animals that were caught, and then empty rows for those that might have been missed."""
    caught = captures[captures.any(1)]
    return np.pad(caught, ((0, rows - len(caught)), (0, 0)))


def _open_population(rng: Generator, animals: int, occasions: int, survival: float, p: float) -> np.ndarray:
    age = np.arange(occasions) - rng.integers(occasions, size=(animals, 1))
    return rng.binomial(1, p * ((age >= 0) & (age < rng.geometric(1 - survival, (animals, 1)))))


def _labels(rng: Generator, chances: np.ndarray) -> np.ndarray:
    return rng.multinomial(1, chances).argmax(-1)


def n_mixture(rng: Generator) -> Data:
    return {"y": rng.binomial(rng.poisson(5.0, (40, 1)), 0.5, (40, 3))}


def occupancy(rng: Generator) -> Data:
    habitat, wind = np.c_[np.ones(200), rng.normal(size=(200, 2))], rng.normal(size=(200, 4))
    occupied = rng.binomial(1, expit(habitat @ [0.3, 1.0, -0.7]))
    return {"habitat": habitat, "wind": wind, "y": rng.binomial(occupied[:, None], expit(-0.3 - 0.8 * wind))}


def jolly_seber(rng: Generator) -> Data:
    return {"y": _padded(_open_population(rng, 150, 7, survival=0.7, p=0.5), 300)}


def spatial_capture(rng: Generator) -> Data:
    traps, side, nights = 2.0 + np.array(list(np.ndindex(5, 5))), 8.0, 5
    squared = ((rng.uniform(0, side, (40, 1, 2)) - traps) ** 2).sum(-1)
    captures = rng.binomial(nights, 0.3 * np.exp(-squared / (2 * 0.6**2)))
    return {"traps": traps, "side": side, "nights": nights, "y": _padded(captures, 100)}


def dynamic_occupancy(rng: Generator) -> Data:
    z = [rng.binomial(1, 0.6, 100)]
    for _ in range(7):
        z.append(rng.binomial(1, np.where(z[-1], 0.8, 0.15)))
    y = rng.binomial(np.transpose(z)[..., None], 0.4, (100, 8, 3))
    return {"y": np.where(rng.random(y.shape) < 0.1, np.nan, y)}


def gompertz(rng: Generator) -> Data:
    return {"counts": rng.poisson(np.exp(3.5 + lfilter([0.25], [1, -0.7], rng.normal(size=50))))}


def network(rng: Generator) -> Data:
    treatment = np.sort([rng.choice(6, 2, replace=False, p=[0.4, 0.2, 0.1, 0.1, 0.1, 0.1]) for _ in range(30)])
    logits = rng.normal(-1.5, 0.6, (30, 1)) + rng.normal(0, 0.6, 6)[treatment] + rng.normal(0, [0, 0.3], (30, 2))
    n = rng.integers(30, 300, (30, 1)).repeat(2, axis=1)
    return {"treatment": treatment, "n": n, "r": rng.binomial(n, expit(logits))}


def diagnostic(rng: Generator) -> Data:
    n = rng.integers([10, 30], [80, 300], (25, 2))
    return {"n": n, "r": rng.binomial(n, expit(rng.multivariate_normal([1.5, 2.2], [[0.5, -0.3], [-0.3, 0.7]], 25)))}


def capture_recapture(rng: Generator) -> Data:
    """Of about the size of the dipper data that the example reads."""
    captures = _open_population(rng, 310, 7, survival=0.56, p=0.9)
    return {"caught": captures[captures.any(1)]}


def hmm_enum(rng: Generator) -> Data:
    tunes, beats, states = 20, 40, 4
    moves, chords = 0.7 * np.eye(states) + 0.3 / states, [np.zeros(tunes, int)]
    for _ in range(beats):
        chords.append(_labels(rng, moves[chords[-1]]))
    sounds = rng.beta(0.4, 1.0, (states, 12))
    notes = rng.binomial(1, sounds[np.transpose(chords[1:])])
    return {"notes": notes, "lengths": rng.integers(beats // 2, beats + 1, tunes), "states": states}


def horseshoe_regression(rng: Generator) -> Data:
    X = rng.normal(size=(100, 32))
    return {"X": X, "y": rng.normal(X[:, :3] @ [2.0, -1.0, 0.5], 0.05)}


def annotation(rng: Generator) -> Data:
    skill = rng.uniform(0.5, 0.85, (5, 1))
    truth = np.eye(3)[rng.choice(3, (150, 1), p=[0.55, 0.3, 0.15])]
    return {"ratings": _labels(rng, skill * truth + (1 - skill) / 3), "classes": 3}


def baseball(rng: Generator) -> Data:
    return {"at_bats": np.full(18, 45), "hits": rng.binomial(45, rng.beta(27, 73, 18))}


def ucbadmit(rng: Generator) -> Data:
    department, male = np.divmod(np.arange(12), 2)
    lines, applied = rng.normal([-0.5, -0.2], [1.2, 0.4], (6, 2))[department], rng.integers(25, 800, 12)
    admitted = rng.binomial(applied, expit(lines[:, 0] + lines[:, 1] * male))
    return {"department": department, "male": male, "applied": applied, "admitted": admitted}


def gp(rng: Generator) -> Data:
    x = np.linspace(-1, 1, 25)
    y = rng.normal(x + np.sin(4 * x), 0.15)
    return {"x": x, "y": (y - y.mean()) / y.std()}


def stochastic_volatility(rng: Generator) -> Data:
    return {"returns": np.exp(rng.normal(0, 0.08, 500).cumsum()) * rng.standard_t(10, 500)}


def _tastes(rng: Generator) -> np.ndarray:
    return rng.multivariate_normal(rng.normal(size=5), 0.3 + 0.5 * np.eye(5), 300)


def clusters(rng: Generator) -> Data:
    centres, roots = np.c_[[-3, 0, 3], rng.normal(0, 1.5, (3, 3))], rng.normal(np.eye(4), 0.3, (3, 4, 4))
    z = rng.choice(3, 2000, p=[0.5, 0.3, 0.2])
    return {"y": centres[z] + np.einsum("ijk,ik->ij", roots[z], rng.normal(size=(2000, 4)))}


def slopes(rng: Generator) -> Data:
    X = rng.normal([1, 0, 0, 0, 0], [0, 1, 1, 1, 1], (300, 15, 5))
    return {"X": X, "y": rng.normal(np.einsum("irk,ik->ir", X, _tastes(rng)), rng.uniform(0.5, 1.5, (300, 1)))}


def volatility(rng: Generator) -> Data:
    return {"y": rng.normal(0, np.exp((lfilter([0.2], [1, -0.97], rng.normal(size=2000)) - 9) / 2))}


def items(rng: Generator) -> Data:
    margin = rng.normal(size=(1000, 1)) * rng.uniform(0.5, 1.5, 30) - rng.normal(0, 0.7, 30)
    return {"y": (rng.normal(margin) > 0).astype(int)}


def factors(rng: Generator) -> Data:
    y = rng.normal(rng.normal(size=(1000, 2)) @ rng.normal(0, 0.7, (2, 12)), rng.uniform(0.5, 1, 12))
    return {"y": y - y.mean(0)}


def conjoint(rng: Generator) -> Data:
    X = rng.normal(size=(300, 12, 3, 5))
    return {"X": X, "y": rng.gumbel(np.einsum("itak,ik->ita", X, _tastes(rng))).argmax(-1)}
