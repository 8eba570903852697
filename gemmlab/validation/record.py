"""Run the designed cases on a device, and note what it is."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

import gemmlab
from gemmlab.backends.live.device import LiveDevice
from gemmlab.errors import NotModelledError, RefusedError
from gemmlab.formats.records import get_format
from gemmlab.validation.black_box import run_case
from gemmlab.validation.designs import designed_cases
from gemmlab.validation.recording import Recording

if TYPE_CHECKING:
    from gemmlab.devices.device import Device

# The beginnings of the environment variables that steer a library's choice of a kernel.
_SETTINGS = (
    "CUBLAS", "DISABLE_ADDMM_", "HIPBLAS", "HSA_OVERRIDE_GFX_VERSION", "NVIDIA_TF32_OVERRIDE",
    "PYTORCH_TUNABLEOP_", "ROCBLAS_", "TENSILE_", "TORCH_ALLOW_TF32_", "TORCH_BLAS_",
)  # fmt: skip


def record(device: "Device | LiveDevice") -> Recording:
    """What the device refuses or fails at is listed, and the rest is recorded."""
    formats = [name for name in device.formats if get_format(name).bits >= 16]
    if isinstance(device, LiveDevice) and device.is_gpu and "tf32" not in formats:
        formats.append("tf32")  # so that `skipped` says why it has none
    cases, skipped = [], {}
    for case in designed_cases(formats, device.fp8_formats):
        try:
            cases.append(replace(case, tensors=case.tensors | {"output": run_case(case, device)}))
        except (RefusedError, NotModelledError) as error:
            skipped[case.title] = str(error)
    if not cases:
        raise RefusedError(f"{device.name} ran none of the cases: {next(iter(skipped.values()))}")
    return Recording(_machine(device), cases, skipped)


def _machine(device: "Device | LiveDevice") -> dict[str, Any]:
    machine: dict[str, Any] = {"title": device.title, "is_hardware": device.is_live}
    versions = {"gemmlab": gemmlab.__version__, "torch": str(torch.__version__)}
    versions |= {"numpy": np.__version__, "python": platform.python_version()}
    if not isinstance(device, LiveDevice):
        emulated = {"architecture": device.profile.architecture, "library": "gemmlab's emulation"}
        return machine | emulated | {"driver": None, "versions": versions}
    machine["environment"] = {
        name: value for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)
    }
    if device.is_gpu:
        machine["blas"] = str(torch.backends.cuda.preferred_blas_library())
        machine["multiprocessors"] = torch.cuda.get_device_properties(
            device.name
        ).multi_processor_count
        for package in metadata.distributions():
            if re.search("cublas|rocblas|hipblas|^rocm", package.name or "", re.IGNORECASE):
                versions[package.name] = package.version
    described = {"architecture": device.architecture, "library": device.library}
    return (
        machine | described | {"driver": _driver() if device.is_gpu else None, "versions": versions}
    )


def _driver() -> str | None:
    """The kernel driver's version, where Linux shows it."""
    files = (
        ["/sys/module/amdgpu/version"]
        if torch.version.hip
        else ["/sys/module/nvidia/version", "/proc/driver/nvidia/version"]
    )
    for file in files:
        with suppress(OSError):
            if found := re.search(r"\b\d+(\.\d+)+\b", Path(file).read_text()):
                return found[0]
    return None
