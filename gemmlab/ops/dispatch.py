"""Send a problem to its device's back end."""

import math
import os
from typing import Any

from gemmlab.backends import (
    emulated,
    emulated_dequant,
    emulated_scaled,
    live,
    live_dequant,
    live_scaled,
)
from gemmlab.backends.live_device import LiveDevice
from gemmlab.backends.problem import Outcome, Problem
from gemmlab.devices import registry
from gemmlab.devices.device import Device
from gemmlab.errors import InputError
from gemmlab.kernels.schedule import Schedule, split_positions
from gemmlab.limits import require_room
from gemmlab.ops.lowering import Graph, add_product, gemm_sizes, operand_graph
from gemmlab.ops.result import Result
from gemmlab.ops.truth import GemmTruth
from gemmlab.progress import work_bar

DeviceLike = str | os.PathLike[str] | Device | LiveDevice


def resolve(device: DeviceLike) -> Device | LiveDevice:
    if isinstance(device, LiveDevice):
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
    device: Device | LiveDevice,
    name: str | None = None,
    graph: Graph | None = None,
    **attrs: Any,
) -> Result:
    """Run a problem. The rest is for the plan: the kernel's name, operands and attributes."""
    outcome, name = run(problem, device), name or problem.operator
    graph, sizes = graph or operand_graph(problem), gemm_sizes(problem)
    separate = outcome.separate_steps if problem.fused else problem.steps
    add_product(graph, name, problem, separate, **attrs)
    operations = (1 if problem.operator == "sum" else 2) * math.prod(sizes)
    evidence = outcome.plan["epilogue"]["evidence"]
    outcome.plan["lowering"] = graph.stage(evidence, operations, [sizes])
    if not device.is_live:
        chains = split_positions(problem.schedule or Schedule(), problem.left.shape[-1])
        outcome.plan["schedule"]["chains"] = len(chains)
    return Result(GemmTruth(problem, name), device, outcome)


def run(problem: Problem, device: Device | LiveDevice) -> Outcome:
    kind, outputs = problem.operator, math.prod(problem.shape)
    work = 0 if device.is_live else outputs * problem.left.shape[-1]
    require_room(f"this {kind}", 16 * outputs, work)
    if isinstance(device, LiveDevice):
        backend = {"scaled_mm": live_scaled, "dequant_matmul": live_dequant}.get(kind, live)
    else:
        backend = {"scaled_mm": emulated_scaled, "dequant_matmul": emulated_dequant}.get(
            kind, emulated
        )
    with work_bar(f"{kind} as {device.name}", work):
        return backend.run(problem, device)
