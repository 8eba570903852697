"""Count the instructions of some micro-kernels, as they are compiled for this processor."""

import gemmlab as gl
from gemmlab.devices.device import find_scaled_unit, find_unit
from gemmlab.engines.cpu.machine_code import parsed, target_machine
from gemmlab.engines.cpu.micro_kernel import kernel_module
from gemmlab.engines.cpu.vectors import WIDTH
from gemmlab.formats.records import E8M0, FLOAT32, get_format
from gemmlab.units.unit import Unit


def instructions(unit: Unit) -> int:
    """Of one row's block, which is straight-line code."""
    machine = target_machine()
    lines = machine.emit_assembly(parsed(str(kernel_module(unit, True)), machine)).splitlines()
    return sum(line.startswith("\t") and not line.startswith("\t.") for line in lines)


def main() -> None:
    half, e4m3 = (get_format("float16"),) * 2, (get_format("e4m3"),) * 2
    units = {
        f"{name} float16": find_unit(gl.device(name), half, FLOAT32, None).unit
        for name in ("h100", "a100", "v100", "mi300")
    }
    units["b200 e4m3"] = find_unit(gl.device("b200"), e4m3, FLOAT32, None).unit
    units["b200 mxfp8"] = find_scaled_unit(gl.device("b200"), e4m3, E8M0).unit
    print(f"{'unit':<16}{'block':>6}  instructions for 8 products")
    for name, unit in units.items():
        print(f"{name:<16}{unit.block:>6}{8 * instructions(unit) / WIDTH / unit.block:>8.1f}")


if __name__ == "__main__":
    main()
