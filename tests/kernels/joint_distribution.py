"""The joint-distribution test (Geweke, 2004), with independent replicates.

Unknowns and data drawn together from the model are a draw from the posterior given those data. A right kernel leaves
their joint law as it was, so each function of them keeps its mean, and the paired differences give exact z-scores.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import bayesdsl as bd
from bayesdsl.graph.algebra import add, multiply
from bayesdsl.graph.evaluate import substitute
from bayesdsl.graph.node import variable
from bayesdsl.kernels.protocol import InOrder
from bayesdsl.kernels.user import requested_steps
from bayesdsl.numerics.arrays import float64
from bayesdsl.numerics.random import RandomStream
from bayesdsl.planning.planner import make_plan
from bayesdsl.program.conditionals.conjugate_pairs import Conditional
from bayesdsl.program.conditionals.gaussian import NOISE, GaussianBlock
from bayesdsl.program.moves import point
from bayesdsl.program.program import Program

REPLICATES = 8_000
SWEEPS = 3
FAULT = 1.4


def plan_given_data(model, kernels=None, kind="first"):
    """The steps of the plan of that kind. The model's data are the sites whose names start with y."""
    statements, simulated = model.statements, bd.simulate(model, draws=1, seed=0)
    data = {name: simulated[name].values[0, 0] for name in statements.sites if name.startswith("y")}
    with float64():
        plan, _ = make_plan(Program.of(statements, given=data), requested_steps(statements, kernels), data)
        (plan,) = [plan] if kind == "first" else [each.build() for each in plan.alternatives if each.kind == kind]
    return plan.steps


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
                moved = kernel.step(values, state, RandomStream(np.uint64(1)).at(number).at(index), jnp.zeros(()))[0]
                return {name: moved.get(name, value) for name, value in values.items()}

            return lax.fori_loop(0, SWEEPS, sweep, values)

        after = jax.tree.map(np.asarray, jax.jit(jax.vmap(run))(before, np.arange(REPLICATES)))
        density = jax.vmap(bd.log_density(model))
        gain = np.subtract(*(np.maximum(np.asarray(density(values)), -1e3) for values in (after, before)))
    old, new = (
        np.hstack([values[name].reshape(REPLICATES, -1)[:, :6] for name in before]) for values in (before, after)
    )
    centre, spread = np.median(old, axis=0), np.abs(old - np.median(old, axis=0)).mean(axis=0) + 1e-12

    def functions(table):
        bounded = np.c_[np.ones(REPLICATES), np.arctan((table - centre) / spread / 2)]
        rows, columns = np.triu_indices(bounded.shape[1])
        return bounded[:, rows] * bounded[:, columns]

    differences = np.c_[functions(new) - functions(old), gain]
    z = np.abs(differences.mean(axis=0)) / (differences.std(axis=0) + 1e-12) * np.sqrt(REPLICATES)
    moved = [
        (after[name] != before[name]).reshape(REPLICATES, -1).any(axis=1).mean() for name in before if name[0] != "y"
    ]
    return z.max(), min(moved)


def _with_every_kind_of_move(path, array):
    name = jax.tree_util.keystr(path)
    if "wait" in name:
        return 0 * array[0]
    return np.full_like(array[0], 0.6) if "share" in name or "shear" in name else array[0]


def with_fault(part):
    """A copy of a kernel that aims at a wrong distribution: too sharp a density, or a wrong parameter."""
    if isinstance(part, tuple):
        return tuple(map(with_fault, part))
    if isinstance(part, Conditional):
        return dataclasses.replace(part, parameters=(multiply(part.parameters[0], FAULT), *part.parameters[1:]))
    if isinstance(part, GaussianBlock):
        noise = variable(NOISE, (part.size,))
        drawn = substitute(list(part.drawn.values()), {noise: multiply(noise, FAULT)})
        return dataclasses.replace(part, drawn=dict(zip(part.drawn, drawn, strict=True)))
    changes = {}
    for name, value in vars(part).items():
        if name in ("density", "table", "pair", "log_prior", "priors", "likelihood", "scores") and value is not None:
            changes[name] = multiply(value, FAULT)
        elif name in (
            "kernels",
            "conditional",
            "block",
            "move",
            "slices",
            "choice",
            "target",
            "chain",
            "selection",
            "discrete",
            "trellis",
            "metropolis",
        ) and not {"density", "likelihood"} & set(vars(part)):
            changes[name] = with_fault(value)
    return dataclasses.replace(part, **changes)


def with_wrong_jacobian(sampler):
    move = sampler.move
    return dataclasses.replace(sampler, move=dataclasses.replace(move, density=add(move.density, point((1,)))))
