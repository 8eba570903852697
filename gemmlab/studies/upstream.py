"""Other projects' test cases as a table."""

from collections.abc import Sequence
from itertools import product

import pandas as pd

from gemmlab.analysis.rows import Devices, as_devices, format_names, label
from gemmlab.errors import NotModelledError
from gemmlab.studies.tabulate import Rows
from gemmlab.validation.upstream import integer_weights, pytorch, pytorch_fp8
from gemmlab.validation.upstream.case import Case, Run, score


def pytorch_cases(
    devices: Devices,
    *,
    formats: Sequence[str] | None = None,
    sample_work: float | None = 1e8,
    seed: int = 0,
) -> pd.DataFrame:
    """One row for each check of PyTorch's addmm, alignment and large-input cases.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    formats : list of str, optional
        Run only the cases of these formats. By default all.
    sample_work : float or None
        A product of more multiply-adds than this is checked on a sample of its outputs. None checks
        them all.
    seed : int
        Of the random operands, from 0 up.

    Returns
    -------
    pandas.DataFrame
        Each check's `atol` and `rtol`, the share of them used (`tolerance_used`) and its `verdict`.
    """
    return _run(pytorch.CASES, devices, formats, sample_work, seed)


def mixed_type_cases(devices: Devices, *, seed: int = 0) -> pd.DataFrame:
    """One row for each check of PyTorch's grid of linear layers with int4 and int8 weights.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    seed : int
        Of the random operands, from 0 up.

    Returns
    -------
    pandas.DataFrame
        Each check's `atol` and `rtol`, the share of them used (`tolerance_used`) and its `verdict`.
    """
    return _run(integer_weights.MIXED_TYPE_CASES, devices, None, None, seed)


def adreno_cases(
    devices: Devices, *, sample_work: float | None = 1e8, seed: int = 0
) -> pd.DataFrame:
    """One row for each of TVM's 21 int4 shapes, each kind of packed words and each accumulator.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    sample_work : float or None
        A product of more multiply-adds than this is checked on a sample of its outputs. None checks
        them all.
    seed : int
        Of the random operands, from 0 up.

    Returns
    -------
    pandas.DataFrame
        Each check's `atol` and `rtol`, the share of them used (`tolerance_used`) and its `verdict`.
    """
    return _run(integer_weights.ADRENO_CASES, devices, None, sample_work, seed)


def _run(
    cases: Sequence[Case],
    devices: Devices,
    formats: Sequence[str] | None,
    work: float | None,
    seed: int,
) -> pd.DataFrame:
    rows = Rows()
    for device, case in product(as_devices(devices), cases):
        if formats is not None and case.format not in format_names(formats, device):
            continue
        with rows.attempt(device, case.format):
            if case.format not in device.formats:
                raise NotModelledError
            for check in case.checks(Run(device, work, seed)):
                rows.add(device, check.result.plan, **score(case, check))
    return rows.table()


def pytorch_fp8_cases(devices: Devices, *, seed: int = 0) -> pd.DataFrame:
    """One row for each of PyTorch's FP8 cases: what upstream expects, and what happens.

    A device without FP8 refuses them all, as upstream expects. A live GPU is held to what upstream
    expects of its architecture, except where that needs a native amax.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    seed : int
        Of the random operands, from 0 up.

    Returns
    -------
    pandas.DataFrame
        Each case's `expected` and actual `outcome`, whether it is `as_expected`, and the `reason`.
    """
    targets, rows = as_devices(devices), []
    for device, case in product(targets, pytorch_fp8.CASES):
        expected, outcome, reason = case.run(device, targets[0], seed)
        rows.append(
            {
                "device": label(device),
                "case": case.name,
                "expected": expected,
                "outcome": outcome,
                "as_expected": expected in (outcome, pytorch_fp8.NOT_ASSERTED),
                "reason": reason,
            }
        )
    return pd.DataFrame(rows)
