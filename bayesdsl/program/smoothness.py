"""Whether a gradient is a fair guide to a conditional density."""

from collections.abc import Sequence

from bayesdsl.graph.node import Node, reading
from bayesdsl.language.statements import Factor
from bayesdsl.program.program import Program

_JUMPS = {"lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "round", "sign", "rem", "argmax", "argmin"}
_NO_GRADIENT = {"while", "pure_callback", "io_callback", "regularized_incomplete_beta"}
_OPEN_ENDED = {"while", "pure_callback", "io_callback"}
_ENDS = ("low", "high")


def roughness(program: Program, names: Sequence[str]) -> str | None:
    """Why the conditional of these sites may jump or have no gradient; None if nothing shows that it does."""
    if lumped := sorted(program.lumped.intersection(names)):
        return f"'{lumped[0]}' has mass nearer to an end of its range than a float can be"
    for factor in program.blanket(names):
        if _lacks_gradient(factor, names):
            return f"'{factor.name}' has no gradient"
        if _may_jump(reading(factor.parameters.values(), names), frozenset(names)):
            return f"'{factor.name}' may jump"
        has_moving_end = not factor.support.holds.reads.isdisjoint(names) and any(
            end in factor.parameters for end in _ENDS
        )
        if has_moving_end and factor.name not in names:
            return f"the support of '{factor.name}' moves"
    return None


def has_gradient(program: Program, names: Sequence[str]) -> bool:
    return not any(_lacks_gradient(factor, names) for factor in program.blanket(names))


def _lacks_gradient(factor: Factor, names: Sequence[str]) -> bool:
    return any(node.ops & _NO_GRADIENT for node in reading([factor.terms], names))


def is_open_ended(node: Node) -> bool:
    """Whether it runs a loop of unknown length or foreign code, even within a function with its own derivative."""
    return not _OPEN_ENDED.isdisjoint(node.ops.union(node.params.get("ops", ())))


def _may_jump(nodes: list[Node], names: frozenset[str]) -> bool:
    """A choice between formulas in the very sites that it tests is taken for one smooth function, as in `ndtr`."""

    def is_piecewise(user: Node) -> bool:
        return user.op == "select_n" and all(case.reads >= user.inputs[0].reads & names for case in user.inputs[1:])

    users = [(source, user) for user in nodes for source in user.inputs]
    smoothed = {source for source, _ in users} - {source for source, user in users if not is_piecewise(user)}
    return any(node.op in _JUMPS and node not in smoothed for node in nodes)
