"""Describe what a call was lowered to, as a JSON-ready graph of tensors and kernels."""

from collections.abc import Sequence
from typing import Any

from gemmlab.evidence import stage
from gemmlab.ops.operands import transposed
from gemmlab.program.operand import Operand
from gemmlab.program.problem import Problem
from gemmlab.program.quantised import Dequantising, Scaled

_CONSTANTS = (
    "w",
    "weight",
    "bias",
    "scale",
    "zero_point",
    "minimum",
    "mean",
    "var",
    "gamma",
    "beta",
)


class Graph:
    """Nodes in the order that they run. A kernel names its inputs by their places in the list."""

    def __init__(self) -> None:
        self.nodes: list[dict[str, Any]] = []

    def tensor(self, name: str, shape: Sequence[int], dtype: str) -> int:
        return self._add("const" if name in _CONSTANTS else "input", name, shape, dtype)

    def operand(self, name: str, operand: Operand) -> int:
        return self.tensor(name, operand.values.shape, operand.format.name)

    def kernel(
        self, name: str, inputs: Sequence[int], shape: Sequence[int], dtype: str, /, **attrs: Any
    ) -> int:
        return self._add("kernel", name, shape, dtype, inputs=list(inputs), attrs=attrs)

    def step(self, name: str, *others: int, **attrs: Any) -> int:
        """A kernel that changes the last kernel's output element by element."""
        last = max(i for i, node in enumerate(self.nodes) if node["op"] == "kernel")
        node = self.nodes[last]
        return self.kernel(name, [last, *others], node["shape"], node["dtype"], **attrs)

    def stage(self, evidence: str, operations: int, gemms: Sequence[Sequence[int]] = ()) -> dict:
        """The plan's entry. `gemms` holds each product's (batch, M, K, N)."""
        kernels = ", then ".join(node["name"] for node in self.nodes if node["op"] == "kernel")
        return stage(
            evidence,
            f"{kernels}; {operations:,} operations",
            nodes=self.nodes,
            gemms=[dict(zip(("batch", "m", "k", "n"), gemm, strict=True)) for gemm in gemms],
            operations=operations,
        )

    def _add(self, op: str, name: str, shape: Sequence[int], dtype: str, **more: Any) -> int:
        self.nodes.append({"op": op, "name": name, "shape": list(shape), "dtype": dtype, **more})
        return len(self.nodes) - 1


def operand_graph(problem: Problem, attrs: dict[str, Any]) -> Graph:
    """The tensors that a product multiplies, as a kernel with these attributes takes them."""
    graph = Graph()
    if isinstance(problem, Dequantising):
        weight = problem.weight
        graph.tensor("weight", weight.codes.shape, weight.format_name)
        graph.tensor("scale", weight.scales.shape, weight.scale_format.name)
        if weight.zeros.any():
            graph.tensor("zero_point", weight.zeros.shape, "int16")
        if weight.minimums is not None:
            graph.tensor("minimum", weight.minimums.shape, "float32")
        graph.operand("x", problem.a)
        return graph
    names = "xw" if problem.operator == "linear" else "ab"
    for name, operand in zip(names, (problem.a, problem.b), strict=True):
        graph.operand(name, transposed(operand, name) if f"transpose_{name}" in attrs else operand)
    if isinstance(problem, Scaled):
        scaling = problem.scaling
        for name, scale in zip("ab", scaling.given, strict=True):
            graph.tensor(f"scale_{name}", scale.shape, scaling.recipe.scale_format.name)
    return graph


def add_product(
    graph: Graph, name: str, problem: Problem, separate: Sequence[str], **attrs: Any
) -> None:
    """Add the product of the graph's unused nodes, and the `separate` steps of its epilogue."""
    used = {place for node in graph.nodes for place in node.get("inputs", ())}
    inputs = [place for place in range(len(graph.nodes)) if place not in used]
    parts: dict[str, tuple[list[int], dict[str, Any]]] = {}
    epilogue = problem.epilogue
    for step in epilogue.step_names:
        if step == "multiply":
            parts[step] = [], {"alpha": epilogue.alpha}
        elif step == "add" and problem.c:
            role = "c" if problem.operator in ("mma", "addmm", "baddbmm") else "bias"
            weight = {} if epilogue.beta == 1 else {"beta": epilogue.beta}
            parts[step] = [graph.operand(role, problem.c)], weight
        elif epilogue.reserve is not None:
            reserve = graph.tensor("reserve", problem.shape, problem.a.format.name)
            parts[step] = [reserve], {"activation": step}
        else:
            parts[step] = [], {"activation": step}
    for step in parts.keys() - set(separate):
        inputs += parts[step][0]
        attrs |= parts[step][1]
    graph.kernel(
        name, sorted(inputs), problem.shape, problem.output.name, **dict(sorted(attrs.items()))
    )
    for step in separate:
        others, own = parts[step]
        graph.step(step, *others, **{k: v for k, v in own.items() if k != "activation"})
