"""Where an engine's kernels run: on a GPU, or in Triton's interpreter."""

from dataclasses import dataclass

import torch

from gemmlab.errors import InputError, first_line

_OLDEST_TRITON = (3, 6)  # the oldest that the kernels have been compiled with


@dataclass(frozen=True)
class Place:
    """`name` is the engine's, such as "cuda:0"."""

    name: str
    interpreted: bool

    @property
    def device(self) -> torch.device:
        """Where the kernels' tensors lie."""
        return torch.device("cpu" if self.interpreted else self.name)

    def __str__(self) -> str:
        return f"{self.name}, in Triton's interpreter" if self.interpreted else self.name


def find_place(name: str) -> Place:
    """Raise unless kernels can run under this name. Nothing falls back to the CPU."""
    try:
        import triton
    except ImportError as error:
        raise InputError(
            f"the engine {name} needs Triton ({first_line(error)}): install it with "
            "pip install 'gemmlab[gpu]', on Linux, or choose the engine cpu"
        ) from None
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        raise InputError(
            f"the engine {name} needs Triton 3.6 or later, which comes with torch 2.10, and this "
            f"is {triton.__version__}"
        )
    if triton.knobs.runtime.interpret:
        return Place(name, interpreted=True)
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in present:
        raise InputError(
            f"no engine {name}: torch {torch.__version__} sees {len(present)} GPUs. Choose from "
            f"{', '.join(['cpu', *present])}, or set TRITON_INTERPRET=1 to run the GPU's kernels "
            "slowly without one"
        )
    return Place(name, interpreted=False)
