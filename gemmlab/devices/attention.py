"""Decide what a device runs for attention, and put that into words."""

from gemmlab.devices.device import Device
from gemmlab.devices.plan import plan
from gemmlab.errors import InputError, NotModelledError
from gemmlab.evidence import ASSUMED, Plan, stage
from gemmlab.program.attention import USUAL_BLOCK, Attention
from gemmlab.program.problem import Epilogue, Instruction
from gemmlab.program.program import Program


def plan_attention(problem: Attention, device: Device) -> tuple[Program, Plan]:
    """The program that both products run, and the description of the whole."""
    wide = problem.accumulator
    if any(entry.unit.flushes for entry in device.profile.units):
        raise NotModelledError(
            f"a softmax needs IEEE 754 float32 arithmetic, which {device.name} has not"
        )
    scores = Instruction(
        operator="mma", a=problem.q, b=problem.k, left=problem.queries, right=problem.keys.mT,
        shape=(), accumulator=wide, epilogue=Epilogue(wide, beta=1.0), instruction=None,
    )  # fmt: skip
    chain = plan(scores, device)
    splits, block = problem.key_blocks(), problem.block or USUAL_BLOCK
    if block % chain.unit.block and block < problem.keys.shape[-2]:
        raise InputError(
            f"attention's block is {block}, and must be a multiple of {chain.unit.block}, the "
            f"block length of this unit on {device.name}"
        )

    name, scaled = problem.format.name, problem.weight_scale != 1
    weights = f"the weights are {f'times {problem.weight_scale:g} and ' * scaled}rounded to {name}"
    count = sum(map(len, splits))
    order = f"{count} block{'s' * (count != 1)} of up to {block} keys, the last first"
    if problem.kv_splits > 1:
        order += f", in {len(splits)} of the {problem.kv_splits} splits asked for"
    joins = "is added to" if problem.promotes else "continues"
    order += (
        f"; an online softmax in {wide.name}, whose exp2 is correctly rounded, as a GPU's is not; "
        f"each block's product with v {joins} the accumulator"
    )
    last = f"acc times the reciprocal of the weights' sum, then to {problem.output.name}"
    return chain, {
        "operands": stage(ASSUMED, f"{name}; {weights}", **problem.describe_operands()),
        "unit": chain.description["unit"],
        "schedule": stage(
            ASSUMED, order, block=block, kv_splits=len(splits), promote=problem.promotes
        ),
        "epilogue": stage(ASSUMED, f"{last}, nearest even", output=problem.output.name),
    }
