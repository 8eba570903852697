"""Send a problem to its device's back end."""

import math
import os
from typing import Any

from gemmlab.backends.backend import Outcome
from gemmlab.backends.choice import AnyDevice, backend_of
from gemmlab.devices import registry
from gemmlab.errors import InputError
from gemmlab.limits import require_room
from gemmlab.ops.lowering import Graph, add_product, operand_graph
from gemmlab.ops.reference import ProductReference
from gemmlab.ops.result import Result
from gemmlab.program.problem import Problem, Sum
from gemmlab.progress import work_bar

DeviceLike = str | os.PathLike[str] | AnyDevice


def resolve(device: DeviceLike) -> AnyDevice:
    if isinstance(device, AnyDevice):
        return device
    if str(device).lower().partition(":")[0] in ("cpu", "cuda"):
        raise InputError(
            f"{str(device)!r} is a torch device, and a name always means an emulated one: pass "
            f"gl.live_device({str(device)!r}), or choose from "
            + ", ".join(registry.packaged_devices())
        )
    return registry.device(device)


def solve(
    problem: Problem,
    device: AnyDevice,
    name: str | None = None,
    graph: Graph | None = None,
    **attrs: Any,
) -> Result:
    """Run a problem. The rest is for the plan: the kernel's name, operands and attributes."""
    outcome, name = run(problem, device), name or problem.operator
    graph = graph or operand_graph(problem, attrs)
    add_product(graph, name, problem, outcome.separate_steps, **attrs)
    operations = multiply_adds(problem) * (1 if isinstance(problem, Sum) else 2)
    evidence = outcome.plan["epilogue"]["evidence"]
    outcome.plan["lowering"] = graph.stage(evidence, operations, problem.gemms())
    return Result(name, ProductReference(problem), device, outcome)


def run(problem: Problem, device: AnyDevice) -> Outcome:
    work = 0 if device.is_live else multiply_adds(problem)
    require_room(f"this {problem.operator}", 16 * math.prod(problem.shape), work)
    with work_bar(f"{problem.operator} as {device.name}", work):
        return backend_of(device).run(problem)


def multiply_adds(problem: Problem) -> int:
    return sum(map(math.prod, problem.gemms()))
