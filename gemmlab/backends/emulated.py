"""Plan a problem for a profile, and execute the program."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch

from gemmlab.backends.backend import Outcome
from gemmlab.devices.attention import plan_attention
from gemmlab.devices.device import Device, scalar_unit
from gemmlab.devices.plan import plan
from gemmlab.engines.cpu.chain import run_chain
from gemmlab.engines.engine import Engine
from gemmlab.errors import warn
from gemmlab.evidence import ASSUMED
from gemmlab.formats.tensors import to_tensor
from gemmlab.program import auxiliary
from gemmlab.program.attention import Attention
from gemmlab.program.epilogue import scales_and_bias
from gemmlab.program.executor import OUTPUT, STAGES, execute
from gemmlab.program.problem import Problem
from gemmlab.program.quantised import Scaled
from gemmlab.program.tiled_attention import LOGSUMEXP, TiledAttention


@dataclass(frozen=True)
class Emulated:
    device: Device
    engine: Engine = run_chain

    def run(self, problem: Problem) -> Outcome:
        program = plan(problem, self.device)
        stages, name = program.description, self.device.name
        found = execute(program, self.engine, [scales_and_bias.__name__])
        if difference := stages["operands"].get("in_torch"):
            warn(f"{difference}; these values are what {name}'s unit gives in another kernel")
        elif isinstance(problem, Scaled) and problem.fast_accumulation and _is_fixed(problem):
            warn("use_fast_accum is not used: with block scales or int8, it decides no promotion")
        values, amax, scaled = found[OUTPUT], None, None
        if method := stages["epilogue"].get("amax"):
            scaled = found.get(scales_and_bias.__name__, values)
            largest = np.abs(values if method == "output" else scaled).max(initial=0)
            amax = torch.as_tensor(largest, device="cpu")
        separate = () if problem.epilogue.fused else tuple(problem.epilogue.step_names)
        return Outcome(to_tensor(values, problem.output), stages, amax, scaled, separate)

    def run_auxiliary(self, operation: auxiliary.Auxiliary) -> Outcome:
        fmt = operation.output
        unit = scalar_unit(self.device, fmt, fmt).unit
        values = to_tensor(auxiliary.execute(operation, unit, self.engine), fmt)
        kind = "without subnormals or fusing" if unit.flushes else "as in IEEE 754"
        order = "each window row by row" if "avg" in operation.name else "none"
        arithmetic = f"scalar {unit.accumulator.name} operations, {kind}"
        return Outcome(values, operation.describe(ASSUMED, arithmetic, order))

    def record_stages(
        self, problem: Problem, stages: Collection[str] = STAGES
    ) -> dict[str, np.ndarray]:
        found = execute(plan(problem, self.device), self.engine, stages)
        return {name: values.astype(np.float64) for name, values in found.items()}

    def run_attention(self, problem: Attention) -> Outcome:
        chain, description = plan_attention(problem, self.device)
        found = TiledAttention(problem, chain, self.engine).run()
        values = to_tensor(found[OUTPUT], problem.output)
        return Outcome(values, description, logsumexp=found[LOGSUMEXP])

    def record_attention_stages(self, problem: Attention) -> dict[str, np.ndarray]:
        chain, _ = plan_attention(problem, self.device)
        found = TiledAttention(problem, chain, self.engine, records_stages=True).run()
        return {stage: found[stage].astype(np.float64) for stage in STAGES}


def _is_fixed(problem: Scaled) -> bool:
    """Whether the operands alone decide the promotion."""
    return bool(problem.scaling.inner) or problem.accumulator.is_integer
