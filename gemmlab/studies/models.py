"""A whole language model, run as several GPUs would."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from gemmlab.analysis.rows import Devices, as_devices, whole_number
from gemmlab.backends.live.torch_flags import precision_flags
from gemmlab.files.extract import DEFAULT_TEXT, load_model
from gemmlab.metrics.summary import normwise
from gemmlab.models.emulation import emulate
from gemmlab.ops.gemm import matmul
from gemmlab.studies.tabulate import Rows


def model_drift(
    devices: Devices, model: str, *, text: str = DEFAULT_TEXT, tokens: int = 128
) -> pd.DataFrame:
    """A Hugging Face model's forward pass in bfloat16 under `emulate`, layer by layer.

    Parameters
    ----------
    devices : device or list of devices
        Emulated ones. The others are compared with the first.
    model : str
        A causal language model's name on the hub, or its folder. It needs transformers.
    text : str
        What the model reads. The default is a short English paragraph.
    tokens : int
        The most tokens of it to take.

    Returns
    -------
    pandas.DataFrame
        `distance` and `differing_share` are against the first device, and `normwise` against the
        model in float32 on this CPU. The rows without a `layer` are those of the logits.
    """
    tokens, targets, rows = whole_number(tokens, "tokens"), as_devices(devices), Rows()
    tokenizer, network = load_model(model, torch.bfloat16)
    ids = tokenizer(text, return_tensors="pt").input_ids[:, :tokens]

    def outputs() -> list[np.ndarray]:
        with torch.no_grad():
            found: Any = network(ids, output_hidden_states=True)
        return [x[0].double().numpy() for x in (*found.hidden_states[1:], found.logits)]

    runs = []
    for device in targets:
        with emulate(device):
            runs.append(outputs())
    network.float()
    with precision_flags():
        plain = outputs()
    for device, run in zip(targets, runs, strict=True):
        plan = matmul([1], [1], dtype="bfloat16", device=device).plan
        for layer, (own, first, wide) in enumerate(zip(run, runs[0], plain, strict=True), 1):
            is_logits = layer == len(run)
            changes = int((own.argmax(-1) != first.argmax(-1)).sum())
            rows.add(
                device, plan, format="bfloat16", tokens=ids.shape[1],
                layer=np.nan if is_logits else layer, distance=normwise(own - first, first),
                differing_share=float((own != first).mean()),
                normwise=normwise(own - wide, wide), top_token_changes=changes if is_logits else 0,
            )  # fmt: skip
    return rows.table()
