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
from gemmlab.engines.engine import CPU, Engine
from gemmlab.engines.gpu.chain import GpuEngine
from gemmlab.engines.gpu.place import find_place
from gemmlab.errors import warn
from gemmlab.evidence import ASSUMED, Plan
from gemmlab.formats.tensors import to_tensor
from gemmlab.program import auxiliary
from gemmlab.program.attention import Attention
from gemmlab.program.epilogue import scales_and_bias
from gemmlab.program.executor import OUTPUT, STAGES, execute
from gemmlab.program.problem import Problem
from gemmlab.program.program import Program
from gemmlab.program.quantised import Scaled
from gemmlab.program.tiled_attention import LOGSUMEXP, TiledAttention


@dataclass(frozen=True)
class Emulated:
    device: Device

    def run(self, problem: Problem) -> Outcome:
        program = plan(problem, self.device)
        engine = self._new_engine()
        found = execute(program, engine, [scales_and_bias.__name__])
        stages = _with_engine(program.description, engine)
        warn_of_differences(program, self.device)
        values, amax, scaled = found[OUTPUT], None, None
        if method := stages["epilogue"].get("amax"):
            scaled = found.get(scales_and_bias.__name__, values)
            largest = np.abs(values if method == "output" else scaled).max(initial=0)
            amax = torch.as_tensor(largest, device="cpu")
        separate = () if problem.epilogue.fused else tuple(problem.epilogue.step_names)
        return Outcome(to_tensor(values, problem.output), stages, amax, scaled, separate)

    def run_auxiliary(self, operation: auxiliary.Auxiliary) -> Outcome:
        fmt = operation.output
        unit, engine = scalar_unit(self.device, fmt, fmt).unit, self._new_engine()
        values = to_tensor(auxiliary.execute(operation, unit, engine), fmt)
        kind = "without subnormals or fusing" if unit.flushes else "as in IEEE 754"
        order = "each window row by row" if "avg" in operation.name else "none"
        arithmetic = f"scalar {unit.accumulator.name} operations, {kind}"
        return Outcome(values, _with_engine(operation.describe(ASSUMED, arithmetic, order), engine))

    def record_stages(
        self, problem: Problem, stages: Collection[str] = STAGES
    ) -> dict[str, np.ndarray]:
        found = execute(plan(problem, self.device), self._new_engine(), stages)
        return {name: values.astype(np.float64) for name, values in found.items()}

    def run_attention(self, problem: Attention) -> Outcome:
        chain, description = plan_attention(problem, self.device)
        engine = self._new_engine()
        found = TiledAttention(problem, chain, engine).run()
        values = to_tensor(found[OUTPUT], problem.output)
        return Outcome(values, _with_engine(description, engine), logsumexp=found[LOGSUMEXP])

    def record_attention_stages(self, problem: Attention) -> dict[str, np.ndarray]:
        chain, _ = plan_attention(problem, self.device)
        found = TiledAttention(problem, chain, self._new_engine(), records_stages=True).run()
        return {stage: found[stage].astype(np.float64) for stage in STAGES}

    def _new_engine(self) -> Engine:
        name = self.device.engine
        return run_chain if name == CPU else GpuEngine(find_place(name))


def warn_of_differences(program: Program, device: Device) -> None:
    """Where the values are not those that the caller may take them for."""
    problem = program.problem
    if difference := program.description["operands"].get("in_torch"):
        warn(f"{difference}; these values are what {device.name}'s unit gives in another kernel")
    elif isinstance(problem, Scaled) and problem.fast_accumulation and _is_fixed(problem):
        warn("use_fast_accum is not used: with block scales or int8, it decides no promotion")


def _with_engine(stages: Plan, engine: Engine) -> Plan:
    """Where a GPU was asked for, the unit's stage says what ran on it."""
    if not isinstance(engine, GpuEngine):
        return stages
    names, text = engine.describe()
    unit = stages["unit"]
    return stages | {
        "unit": unit | {"engine": names, "description": f"{unit['description']}; {text}"}
    }


def _is_fixed(problem: Scaled) -> bool:
    """Whether the operands alone decide the promotion."""
    return bool(problem.scaling.inner) or problem.accumulator.is_integer
