"""Catch torch's operators: emulate the products, list those that cannot be, and watch the rest."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.autograd import _get_sequence_nr as next_node_number
from torch.utils import _python_dispatch as modes

from gemmlab.errors import GemmlabError, InputError, NotModelledError
from gemmlab.models.attention import scaled_dot_product
from gemmlab.models.layers import FORWARD
from gemmlab.models.operator_traits import (
    TRAITS,
    Traits,
    call_in_parts,
    comes_apart,
    read_traits,
    with_autocast,
)
from gemmlab.models.operators import emulate_operator
from gemmlab.models.overflow import are_ordinary, has_overflowed, holds_numbers
from gemmlab.models.products import EmulationState, ProductRunner
from gemmlab.ops.operands import borrowing

_COPIES, _TRANSPOSES = ("_to_copy", "clone", "index", "index_select"), ("t", "transpose")

# Autograd takes these apart before a dispatch mode sees them, and their parts do not tell enough.
_ATTENTION, _LINEAR = "scaled_dot_product_attention", "linear"
_SEEN_WHOLE = (
    _ATTENTION, _LINEAR, "linalg_vecdot", "fbgemm_linear_fp16_weight", "fbgemm_linear_int8_weight",
    "fbgemm_linear_fp16_weight_fp32_activation", "fbgemm_linear_int8_weight_fp32_activation",
)  # fmt: skip


@contextmanager
def intercepting(state: EmulationState) -> Iterator[None]:
    """In this thread, torch's products run as `state` asks, and it keeps their record."""
    mode, first_node = Interceptor(state), next_node_number()
    with _switches_set(), mode:
        try:
            yield
        except RuntimeError as error:
            if mode.last_error and "TorchScript" in str(error):  # which drops an error's text
                raise mode.last_error from None
            raise
    mode.claim_graph(first_node, [reference() for reference in list(mode.outputs.values())])
    mode.outputs = {}


class Interceptor(modes.TorchDispatchMode):
    """The dispatch mode of one `with` block.

    A backward pass may follow the block. So the mode keeps track of its outputs, and at its end
    claims the graph behind them: each of those nodes resumes it.
    """

    supports_higher_order_operators = True

    def __init__(self, state: EmulationState) -> None:
        super().__init__()
        self.state = state
        self.last_error: GemmlabError | None = None
        in_use = state.recipes.in_use if state.recipes else []
        self._casts_to_float16 = any(x.forward and x.forward.name == "fp16" for x in in_use)
        self._casts_gradients = any(x.input_gradient or x.weight_gradient for x in in_use)
        for_recipes = ("embedding", *_COPIES, *_TRANSPOSES) if state.recipes else ()
        self._noted = {"_safe_softmax", *for_recipes}
        self._follows_empty = False
        self._enclosing = _open_blocks()
        # Weakly, by id, which a new tensor takes over from a dead one. Nested blocks share them.
        self.outputs: dict[int, Any] = self._enclosing[0].outputs if self._enclosing else {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # its wrapper costs more than most operators; `_set_switches` does that job

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Most operators are views and sums, and leave with no other call of Python."""
        traits, kwargs = TRAITS.get(id(func)) or read_traits(func), kwargs or {}
        if traits.multiplies or traits.has_parts:
            if types:
                return NotImplemented  # a subclass unwraps itself, and its products come back here
            tensors = _tensors_among(args, kwargs)
            if traits.has_parts and comes_apart(func, tensors):
                with self, with_autocast(func):  # in inference mode, matmul arrives whole
                    return self.take_apart(func, traits.name, args, kwargs)
        is_narrowed = traits.multiplies and self._casts_to_float16
        was_ordinary = (
            traits.is_in_place
            and (is_narrowed or getattr(args[0], "dtype", None) is torch.float16)
            and self._watches(args[0])
            and are_ordinary(traits.name, args)
        )
        if traits.multiplies:
            emulate = partial(emulate_operator, func, args, kwargs, tensors)
            in_torch = partial(func, *args, **kwargs)
            values = self._without_modes(self._emulate, traits.name, tensors, emulate, in_torch)
        elif traits.name in self._noted:
            values = self._run_and_note(func, traits.name, args, kwargs)
        else:
            values = func._op(*args, **kwargs)
        if not traits.computes:
            self._follows_empty |= "empty" in traits.name
        else:
            if is_narrowed or getattr(values, "dtype", None) is torch.float16:
                self._note_overflow(traits, args, values, was_ordinary)
            self._follows_empty = False
        # An autograd Function's forward pass turns off both modes, and its output gets a node.
        if torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled():
            self.keep_track_of(values)
        return values

    def take_apart(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Run an operator that torch makes of others, with this mode on the stack."""
        state, in_parts = self.state, call_in_parts(func, args, kwargs)
        if name == _LINEAR:
            return state.layers.run_linear(args[1], in_parts)
        tensors = _tensors_among(args, kwargs)
        if name not in _SEEN_WHOLE or self._leaves_to_torch(tensors):
            return in_parts()
        if name == _ATTENTION:
            if not (_allows_fused_attention() and _are_plain(tensors)):
                return in_parts()
            emulate = lambda run: scaled_dot_product(run, *args, **kwargs)  # noqa: E731
            return self._without_modes(self._emulate, name, tensors, emulate, in_parts)
        before, values = state.products, in_parts()
        if state.products == before:
            state.missed[name, "torch computes it without a matrix product"] += 1
        return values

    def _run_and_note(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """The operators that tell of plain attention, or of a recipe's weights and gradients."""
        state = self.state
        if name == "_safe_softmax" and not self._leaves_to_torch([args[0]]):
            state.has_plain_attention = True
            if _allows_fused_attention():
                state.missed[_ATTENTION, "torch took it apart into a softmax and two products"] += 1
        if state.recipes and name == "embedding":
            args = self._without_modes(state.recipes.table, state.layers, args[0]), *args[1:]
        values = func._op(*args, **kwargs)
        if name in _COPIES:
            state.layers.note_copy(args[0], values)
        elif name in _TRANSPOSES:
            state.nodes.note_transpose(values)
        return values

    def _without_modes(self, task: Callable[..., Any], *arguments: Any) -> Any:
        self.last_error = None
        try:
            if not torch._C._len_torch_dispatch_stack():  # torch takes this one off for its call
                return task(*arguments)
            with modes._disable_current_modes():
                return task(*arguments)
        except GemmlabError as error:
            self.last_error = error
            raise

    def _emulate(
        self, name: str, tensors: list[Tensor], emulate: Callable[..., Any], in_torch: partial[Any]
    ) -> Any:
        """Only where gemmlab has no model does torch's kernel stand in, and it is then listed."""
        if self._leaves_to_torch(tensors):
            return in_torch()
        run = ProductRunner(self.state, name)
        try:
            with borrowing():
                values = emulate(run)
        except GemmlabError as error:
            if run.must_fail:
                raise
            failure = error
        else:
            run.finish()
            return values
        try:
            values = in_torch()  # a malformed call raises torch's own error
        except NotImplementedError:  # torch has no kernel to stand in with
            raise failure from None
        if not isinstance(failure, NotModelledError):
            raise failure
        run.finish_without_emulation(str(failure), tensors)
        return values

    def _leaves_to_torch(self, tensors: list[Tensor]) -> bool:
        """Tensors without values, and all but the one layer that is being measured alone."""
        recipes = self.state.recipes
        if recipes is None or recipes.only is None:
            return bool(tensors) and tensors[0].is_meta
        weights = map(self.state.layers.weight, filter(holds_numbers, tensors))
        return not any(weight and weight.layer.path == recipes.only for weight in weights)

    def _watches(self, x: object) -> bool:
        """Only in a forward pass, as a loss scaler overflows the gradients on purpose."""
        state = self.state
        return (
            not state.first_overflow and holds_numbers(x) and state.layers.current_pass() == FORWARD
        )

    def _note_overflow(self, traits: Traits, args: Any, values: Any, was_ordinary: bool) -> None:
        casts_garbage = self._follows_empty and traits.name == "_to_copy"  # torch.empty(n).half()
        if (
            not casts_garbage
            and self._watches(values)
            and has_overflowed(values, traits.multiplies)
            and (was_ordinary if traits.is_in_place else are_ordinary(traits.name, args))
        ):
            layer = self.state.layers.running()
            self.state.first_overflow = layer.path or layer.model or traits.name

    def keep_track_of(self, values: Any) -> None:
        """Autograd gives them their nodes later. Writing to a view changes its base's."""
        for x in values if isinstance(values, tuple | list) else [values]:
            if isinstance(x, Tensor):
                whole = x if x._base is None else x._base
                self.outputs[id(whole)] = weakref.ref(whole)

    def claim_graph(self, first_node: int, outputs: Iterable[Tensor | None], *_: object) -> None:
        """Every node from that number on, as any may be the one that recomputes a checkpoint."""
        nodes: list[Any] = []
        for x in outputs:
            with suppress(RuntimeError):  # from a view that autograd can no longer use
                nodes.append(getattr(x, "grad_fn", None))
        own, seen = range(first_node, next_node_number()), set()
        while nodes:
            if (node := nodes.pop()) and node not in seen and node._sequence_nr() in own:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
                if node.metadata.setdefault("emulated by", self) is self:  # not an inner block's
                    node.register_prehook(self._resume)

    def _resume(self, _gradients: object) -> None:
        """For one node. Autograd restores the thread's modes after each."""
        if (blocks := _open_blocks()) and blocks[-1] not in self._enclosing:
            if blocks[-1].state is not self.state and self._casts_gradients:
                raise InputError(
                    "this backward pass is in another emulate block than its forward pass, whose "
                    "recipe casts the gradients: call it in that block, or outside any"
                )
            return
        # A pass that fails drops its callbacks, and that ends the context's generator too.
        switches = ExitStack()
        switches.enter_context(_switches_set())
        torch.autograd.Variable._execution_engine.queue_callback(switches.close)
        if torch.is_grad_enabled():  # for second derivatives
            claim = partial(self.claim_graph, next_node_number())
            torch._C._current_autograd_node().register_hook(claim)
        modes._push_mode(self)


def _open_blocks() -> list[Interceptor]:
    """This thread's, the innermost last."""
    return [x for x in modes._get_current_dispatch_mode_stack() if isinstance(x, Interceptor)]


def _allows_fused_attention() -> bool:
    """`sdpa_kernel` may leave only the plain path: two products in float32, and a softmax."""
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()


def _are_plain(tensors: list[Tensor]) -> bool:
    """Floats that are neither empty nor wrapped, by a subclass or by `torch.func`."""
    is_subclass = any(torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python) for x in tensors)
    is_wrapped = is_subclass or torch._C._are_functorch_transforms_active()
    return not is_wrapped and all(map(Tensor.numel, tensors)) and holds_numbers(tensors[0].data)


def _tensors_among(args: Any, kwargs: Any) -> list[Tensor]:
    tensors = []
    for given in (*args, *kwargs.values()):
        for x in given if isinstance(given, list | tuple) else [given]:
            if isinstance(x, Tensor):
                tensors.append(x)
    return tensors


_LOCK = threading.RLock()
_UNDOS: list[ExitStack] = []  # one for each open block; only the first has anything to undo


@contextmanager
def _switches_set() -> Iterator[None]:
    """torch's process-wide settings. The first block sets them and the last one restores them."""
    with _LOCK:
        _UNDOS.append(ExitStack() if _UNDOS else _set_switches())
    try:
        yield
    finally:
        with _LOCK:
            _UNDOS.pop().close()


def _set_switches() -> ExitStack:
    # A block may be opened in a compiled function, and the compiler must then keep out of it.
    frames = import_module("torch._dynamo.eval_frame")  # which takes seconds
    skip = frames.FrameExecStrategy(frames.FrameAction.SKIP, frames.FrameAction.SKIP)
    for entrance in (Interceptor.__torch_dispatch__, _offer):
        frames.set_code_exec_strategy(entrance.__code__, skip)
    with ExitStack() as undo:
        # These two paths hide a whole layer's products in one operator.
        mha, mkldnn = torch.backends.mha, torch.backends.mkldnn
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        undo.callback(setattr, mkldnn, "enabled", mkldnn.enabled)
        mkldnn.enabled = False  # type: ignore[assignment]

        # The compiler gives up for good on a function that it first meets under a dispatch mode.
        undo.enter_context(torch.compiler.set_stance("force_eager"))

        # Unlike a function mode, a kernel is also reached from TorchScript, from torch's own
        # functions and from a recomputation in the backward pass.
        library = undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for name in filter(partial(hasattr, torch.ops.aten), _SEEN_WHOLE):
            for key in ("AutogradCPU", "AutogradCUDA"):
                library.impl(
                    name, partial(_offer, getattr(torch.ops.aten, name).default, name), key
                )

        # torch.func builds its graph on wrappers of tensors, which no dispatch mode sees.
        transforms: Any = import_module("torch._functorch.eager_transforms")
        unwrap = transforms._unwrap_for_grad
        undo.callback(setattr, transforms, "_unwrap_for_grad", unwrap)
        transforms._unwrap_for_grad = partial(_note_and_unwrap, unwrap)

        # Each dispatch mode saves and restores torch's global flags that say a mode is active.
        # This one is on no thread's stack: it only makes the last restoration the right one.
        outermost = undo.enter_context(modes.TorchDispatchMode())
        modes._pop_mode()
        undo.callback(modes._push_mode, outermost)
        return undo.pop_all()


def _note_and_unwrap(unwrap: Callable[..., Tensor], output: Tensor, level: int) -> Tensor:
    """The function that `torch.func.vjp` returns starts its backward pass from these outputs."""
    if blocks := _open_blocks():
        blocks[-1].keep_track_of(output)
    return unwrap(output, level)


def _offer(func: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Give an operator, whole, to this thread's innermost block, if it has one."""
    if not (blocks := _open_blocks()):
        return call_in_parts(func, args, kwargs)()
    if (values := blocks[-1].take_apart(func, name, args, kwargs)).requires_grad:
        blocks[-1].keep_track_of(values)
    return values
