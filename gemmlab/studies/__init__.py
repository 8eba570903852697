"""The experiments behind the notebooks. Each returns a pandas table, and draws nothing."""

from gemmlab.studies.amax import amax_bias_case, amax_sweep, delayed_scaling
from gemmlab.studies.comparison import agreement, side_by_side
from gemmlab.studies.conformance import conformance
from gemmlab.studies.convolutions import batch_norm_folding, mobile_operators
from gemmlab.studies.fp8 import padded_operands
from gemmlab.studies.gradients import (
    accumulator_bias,
    fusion_sweep,
    gradient_sweep,
    small_gradients,
)
from gemmlab.studies.inputs import load_layer, stored_layer
from gemmlab.studies.integer_weights import dequant_sweep, weight_stages
from gemmlab.studies.models import model_drift
from gemmlab.studies.porting import port_layer
from gemmlab.studies.profile import units
from gemmlab.studies.scaling import (
    accumulation_sweep,
    format_comparison,
    recipe_comparison,
    scale_sweep,
)
from gemmlab.studies.stages import error_stages
from gemmlab.studies.sweeps import error_sweep, growth_exponents, split_sweep, ulp_distribution
from gemmlab.studies.upstream import (
    adreno_cases,
    mixed_type_cases,
    pytorch_cases,
    pytorch_fp8_cases,
)
from gemmlab.validation.captures import replay_captures
from gemmlab.validation.public_cases import public_cases
from gemmlab.validation.verify import verify_recording

__all__ = [
    "accumulation_sweep",
    "accumulator_bias",
    "adreno_cases",
    "agreement",
    "amax_bias_case",
    "amax_sweep",
    "batch_norm_folding",
    "conformance",
    "delayed_scaling",
    "dequant_sweep",
    "error_stages",
    "error_sweep",
    "format_comparison",
    "fusion_sweep",
    "gradient_sweep",
    "growth_exponents",
    "load_layer",
    "mixed_type_cases",
    "mobile_operators",
    "model_drift",
    "padded_operands",
    "port_layer",
    "public_cases",
    "pytorch_cases",
    "pytorch_fp8_cases",
    "recipe_comparison",
    "replay_captures",
    "scale_sweep",
    "side_by_side",
    "small_gradients",
    "split_sweep",
    "stored_layer",
    "ulp_distribution",
    "units",
    "verify_recording",
    "weight_stages",
]
