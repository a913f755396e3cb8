"""Which priors of a hierarchical model are at its top level, and which describe its latent variables."""

from bayesdsl.graph.jacobian import is_affine
from bayesdsl.graph.node import Node, reading
from bayesdsl.language.statements import Factor, Statements, steps_of
from bayesdsl.program.program import Program

_PRODUCTS = ("mul", "div", "dot_general", "triangular_solve", "scan")


def top_level_priors(statements: Statements) -> dict[str, list[Factor]]:
    """By site, the factors that state beliefs. The others say how latent variables or unseen data arise.

    Random effects count as latent whether they are centred, with a prior that reads a hyperparameter, or non-centred.
    A prior that is only scaled by a parameter of the likelihood, as a conjugate one is, stays at the top level.
    """
    program = Program.of(statements)
    of_data = frozenset[str]().union(*(each.terms.reads for each in program.factors.values() if each.role != "prior"))
    unknowns = [name for name, site in statements.sites.items() if name in statements.dims and not site.is_outcome]
    found = {}
    for name in unknowns:
        parts = [statements.factors[each] for each in (name, steps_of(name)) if each in statements.factors]
        allowed = {name} if program.is_discrete(name) else {name, *of_data}
        top = [each for each in parts if each.terms.reads <= allowed]
        if top and not _is_non_centred(program, name) and not _labels_rows(program, name):
            found[name] = top
    return found


def _labels_rows(program: Program, name: str) -> bool:
    """Whether it is discrete, with an element for each row of some data."""
    rows = {each.shape[:1] for each in program.children(name) if each.role == "likelihood"}
    return program.is_discrete(name) and program.sites[name].size > 1 and program.sites[name].shape[:1] in rows


def _is_non_centred(program: Program, name: str) -> bool:
    """Whether it is an array with a standard prior, which the model multiplies by an unknown scale."""
    if not _is_standard(program, name):
        return False

    def is_scale(node: Node) -> bool:
        sites = [program.sites[each] for each in node.reads if not program.is_discrete(each)]
        is_bounded = any(each.support.joint is not None or (program.ranges[each.name][0] >= 0).all() for each in sites)
        return is_bounded or (bool(sites) and node.dtype is not None and bool((program.bounds.of(node)[0] >= 0).all()))

    def is_mainly_it(node: Node) -> bool:
        others = [program.sites[each].size for each in node.reads if _is_standard(program, each)]
        return max(others) == program.sites[name].size and is_affine(node, {name: program.sites[name].size})

    uses = [node for child in program.children(name) for node in child.parameters.values() or [child.terms]]
    return any(
        any(is_scale(each) for each in node.inputs if name not in each.reads)
        and any(is_mainly_it(each) for each in node.inputs if name in each.reads)
        for node in reading(uses, [name])
        if node.op in _PRODUCTS
    )


def _is_standard(program: Program, name: str) -> bool:
    parameters = program.factors[name].parameters
    if program.sites[name].size == 1 or not program.sites[name].support.is_whole_line or "loc" not in parameters:
        return False
    scale = parameters.get("scale") or parameters.get("scale_tril")
    is_unit = scale is not None and scale.is_constant and bool(((scale.value == 1) | (scale.value == 0)).all())
    return is_unit and parameters["loc"].equals(0)
