"""The joint-distribution test (Geweke, 2004), with independent replicates.

Unknowns and data drawn together from the model are a draw from the posterior given those data. A right kernel leaves
their joint law as it was, so each function of them keeps its mean, and the paired differences give exact z-scores.
"""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph.algebra import add, multiply
from bayesdsl.graph.evaluate import substitute
from bayesdsl.graph.node import variable
from bayesdsl.kernels.protocol import InOrder
from bayesdsl.numerics.arrays import float64
from bayesdsl.numerics.random import RandomStream
from bayesdsl.planning import generic_rules
from bayesdsl.program.conditionals.conjugate_pairs import Conditional
from bayesdsl.program.conditionals.gaussian import NOISE, GaussianBlock
from bayesdsl.program.moves import point

REPLICATES = 8_000
SWEEPS = 3
FAULT = 1.4


def plan_given_data(model, kernels=None):
    """The model's data are sites whose names start with y. A Gibbs step that changes nothing holds them."""
    data = [name for name in model.statements.sites if name.startswith("y")]
    held = {name: bd.kernels.Gibbs(lambda values, name=name: dist.Delta(values[name])) for name in data}
    discrete_neighbours = generic_rules._discrete_neighbours

    def other_than_data(*arguments):
        return [name for name in discrete_neighbours(*arguments) if name not in data]

    with mock.patch.object(generic_rules, "_discrete_neighbours", other_than_data):
        return [step for step in bd.plan(model, held | (kernels or {})).steps if step.sites[0] not in data]


def largest_z(model, transitions):
    """The worst z-score over means, products and the density; and how often the least mobile site moved."""
    simulated = bd.simulate(model, draws=REPLICATES, seed=0)
    before = {name: simulated[name].values[0] for name in model.statements.sites}
    kernel = InOrder(tuple(transitions))
    with float64():
        _, states = kernel.init([{name: values[0] for name, values in before.items()}])
        state = jax.tree.map_with_path(_with_every_kind_of_move, states)

        def run(values, number):
            def sweep(index, values):
                return (
                    values
                    | kernel.step(values, state, RandomStream(np.uint64(1)).at(number).at(index), jnp.zeros(()))[0]
                )

            return lax.fori_loop(0, SWEEPS, sweep, values)

        after = jax.tree.map(np.asarray, jax.jit(jax.vmap(run))(before, np.arange(REPLICATES)))
        density = jax.vmap(bd.log_density(model))
        adaptation_rate = np.subtract(*(np.maximum(np.asarray(density(values)), -1e3) for values in (after, before)))
    old, new = (
        np.hstack([values[name].reshape(REPLICATES, -1)[:, :6] for name in before]) for values in (before, after)
    )
    centre, spread = np.median(old, axis=0), np.abs(old - np.median(old, axis=0)).mean(axis=0) + 1e-12

    def functions(table):
        bounded = np.c_[np.ones(REPLICATES), np.arctan((table - centre) / spread / 2)]
        rows, columns = np.triu_indices(bounded.shape[1])
        return bounded[:, rows] * bounded[:, columns]

    differences = np.c_[functions(new) - functions(old), adaptation_rate]
    z = np.abs(differences.mean(axis=0)) / (differences.std(axis=0) + 1e-12) * np.sqrt(REPLICATES)
    moved = [
        (after[name] != before[name]).reshape(REPLICATES, -1).any(axis=1).mean() for name in before if name[0] != "y"
    ]
    return z.max(), min(moved)


def _with_every_kind_of_move(path, array):
    name = jax.tree_util.keystr(path)
    return np.full_like(array[0], 0.6) if "share" in name or "shear" in name else array[0]


def with_fault(part):
    """A copy of a kernel that aims at a wrong distribution: too sharp a density, or a wrong parameter."""
    if isinstance(part, tuple):
        return tuple(map(with_fault, part))
    if isinstance(part, Conditional):
        return dataclasses.replace(part, parameters=(multiply(part.parameters[0], FAULT), *part.parameters[1:]))
    if isinstance(part, GaussianBlock):
        random = variable(NOISE, (part.size,))
        drawn = substitute(list(part.drawn.values()), {random: multiply(random, FAULT)})
        return dataclasses.replace(part, drawn=dict(zip(part.drawn, drawn, strict=True)))
    changes = {}
    for name, value in vars(part).items():
        if name in ("density", "table", "pair", "log_prior", "priors", "likelihood") and value is not None:
            changes[name] = multiply(value, FAULT)
        elif name in (
            "kernels",
            "conditional",
            "block",
            "move",
            "choice",
            "target",
            "chain",
            "selection",
            "latent",
            "metropolis",
        ) and not {"density", "likelihood"} & set(vars(part)):
            changes[name] = with_fault(value)
    return dataclasses.replace(part, **changes)


def with_wrong_jacobian(sampler):
    move = sampler.move
    return dataclasses.replace(sampler, move=dataclasses.replace(move, density=add(move.density, point((1,)))))
