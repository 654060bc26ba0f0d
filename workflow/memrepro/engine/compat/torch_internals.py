"""The private APIs of torch, except those of its CUDA allocator and of fake tensors."""

import ctypes
import operator
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.autograd import graph
from torch.jit import _builtins

from memrepro.engine.compat.patches import (
    Order,
    Patch,
    intercept_calls,
    replace_attribute,
    wrap_attribute,
)
from memrepro.errors import UserError

Operation = torch._ops.OpOverload
# Methods of `UntypedStorage` that move a storage to shared memory, or create one there.
SHARED_STORAGE_MOVERS = ("_share_fd_cpu_", "_share_filename_cpu_")
SHARED_STORAGE_FACTORIES = (
    *("_new_shared_fd_cpu", "_new_shared_filename_cpu"),
    *("_new_using_fd_cpu", "_new_using_filename_cpu"),
)
CHECKPOINT_WRITER_NAME = "_save"
"""The function of `torch.serialization` in which `torch.save` writes its ZIP format."""
disable_torch_function = torch._C.DisableTorchFunction
"""Inside this, a tensor's methods run no code of a subclass or a mode."""
get_version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
_BASE_TYPES = (torch.Tensor, torch.nn.Parameter)
_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
_is_transform_active = torch._C._are_functorch_transforms_active
_has_storage = torch._C._has_storage
_get_storage_id: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]


def collect_tensors(*values: object) -> list[torch.Tensor]:
    """Return the tensors in `values` and their containers. torch's pytree is ten times as slow."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple, dict)):
            tensors += collect_tensors(*(value.values() if isinstance(value, dict) else value))
    return tensors


def get_storages(tensor: torch.Tensor, include_fake: bool = False) -> list[torch.UntypedStorage]:
    """Return the storages behind `tensor`. A fake tensor has none, unless `include_fake`."""
    if (cls := type(tensor)) in _BASE_TYPES:
        return _get_base_storages(tensor)
    if hasattr(cls, "__tensor_flatten__"):
        members = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
        return [s for inner in collect_tensors(members) for s in get_storages(inner, include_fake)]
    overrides_dispatch = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if overrides_dispatch and not (include_fake and cls is fake_tensor.FakeTensor):
        return []
    with torch._C.DisableTorchFunctionSubclass():
        return _get_base_storages(tensor)


def _get_base_storages(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    if _is_transformed(tensor) or torch._is_functional_tensor(tensor) or tensor._is_zerotensor():
        return []
    if _has_storage(tensor):
        return [tensor.untyped_storage()]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices().untyped_storage(), tensor._values().untyped_storage()]
    return []


def get_dense_address(tensor: torch.Tensor) -> int | None:
    """A fast path for `get_storages`. None for a subclass, or a tensor with no data pointer."""
    try:
        return tensor.untyped_storage().data_ptr() if type(tensor) in _BASE_TYPES else None
    except RuntimeError:
        return None


def detach_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Like `tensor.detach()`, but no active functorch transform wraps the result."""
    if not _is_transform_active():
        return tensor.detach()
    with torch._C._DisableFuncTorch():
        return tensor.detach()


def get_module_members(module: torch.nn.Module) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """Return the children of `module`, and its parameters and buffers, without running its code."""
    children, parameters, buffers = (
        {name: member for name, member in vars(module).get(key, {}).items() if member is not None}
        for key in ("_modules", "_parameters", "_buffers")
    )
    return children, collect_tensors(parameters, buffers)


def get_named_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return dict(vars(module).get("_buffers", {}).items())


def get_call_tensors(frame: FrameType) -> list[torch.Tensor]:
    """Return the arguments of the module call whose hooks `frame` runs. They get no keywords."""
    variables = frame.f_locals
    return collect_tensors(variables.get("args"), variables.get("kwargs"))


def remove_global_forward_hook(handle: torch.utils.hooks.RemovableHandle) -> None:
    handle.remove()
    torch.nn.modules.module._global_forward_hooks_always_called.pop(handle.id, None)


def exclude_from_compilation(*functions: Any, recursively: bool = True) -> None:
    """Make `torch.compile` run `functions` eagerly, and with `recursively` their callees too."""
    frames = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    skip = frames._FrameExecStrategy(actions.SKIP, actions.SKIP if recursively else actions.DEFAULT)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


@contextmanager
def register_compile_callbacks(on_start: Any, on_end: Any) -> Iterator[None]:
    callbacks = sys.modules["torch._dynamo"].callback_handler
    callbacks.register_start_callback(on_start)
    callbacks.register_end_callback(on_end)
    try:
        yield
    finally:
        with suppress(ValueError):  # torch.compiler.reset() has removed them
            callbacks.remove_start_callback(on_start)
            callbacks.remove_end_callback(on_end)


def wrap_compiled_module_call(decorate: Callable[[Any], Any], order: Order) -> Patch:
    """Wrap `__call__` of what `torch.compile(module)` returns. Import `torch._dynamo` first."""
    return wrap_attribute(sys.modules["torch._dynamo"].OptimizedModule, "__call__", decorate, order)


def is_tracing_graph() -> bool:
    """Return whether `make_fx` is recording, as when torch.compile builds a backward graph."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def get_storage_id(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def get_tensor_storage_id(tensor: torch.Tensor) -> int | None:
    """None for sparse tensors and wrappers. It creates no Python object that holds the storage."""
    return _get_storage_id(tensor) if type(tensor) in _BASE_TYPES and _has_storage(tensor) else None


@cache
def returns_alias(operation: Operation) -> bool:
    return any(result.alias_info for result in operation._schema.returns)


def get_backward_node_id() -> int | None:
    """Return the running node's sequence number, in a backward pass that builds no graph."""
    node = torch._C._current_autograd_node()
    return None if node is None or torch.is_grad_enabled() else get_sequence_number(node)


def is_view(tensor: torch.Tensor) -> bool:
    return bool(tensor._is_view())


def wrap_autograd_engine(wrapper: Callable[..., Any], order: Order = Order.BACKEND) -> Patch:
    """Route `backward` and `grad` through `wrapper(engine, outputs, ...)`."""

    def decorate(engine: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: wrapper(engine, *args, **kwargs)

    return wrap_attribute(torch.autograd, "_engine_run_backward", decorate, order)


@contextmanager
def install_saved_tensors_hooks(pack: Any, unpack: Any, overriders: set[str]) -> Iterator[None]:
    """Install `pack` and `unpack`, but suspend them inside `torch.func`, which rejects hooks.

    The name of whatever suspends or overrides them is added to `overriders`.
    """
    hooks = graph.saved_tensors_hooks(pack, unpack)
    original_enter, original_disable = type(hooks).__enter__, graph.disable_saved_tensors_hooks

    def enter_hooks(new_hooks: graph.saved_tensors_hooks) -> None:
        if new_hooks is not hooks:
            overriders.add("`checkpoint` or other saved-tensor hooks")
        original_enter(new_hooks)

    @contextmanager
    def disable_hooks(message: str) -> Iterator[None]:
        top_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        if is_on_top := top_hooks is not None and top_hooks[0] is pack:
            if not torch.compiler.is_compiling():
                overriders.add("torch.func")
            hooks.__exit__()
        try:
            with original_disable(message):
                yield
        finally:
            if is_on_top:
                hooks.__enter__()

    with (
        hooks,
        replace_attribute(graph, "disable_saved_tensors_hooks", disable_hooks),
        replace_attribute(type(hooks), "__enter__", enter_hooks),
    ):
        yield


def enable_cpu_allocation_counter() -> Callable[[], int]:
    """Enable c10's running total of CPU tensor bytes, and return a function that reads it."""
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    ctypes.c_bool.in_dll(c10, "FLAGS_caffe2_report_cpu_memory_usage").value = True
    get_reporter = c10["_ZN3c1025profiledCPUMemoryReporterEv"]
    get_reporter.restype = ctypes.c_void_p
    counter = ctypes.c_size_t.from_address(get_reporter() + 96)  # after a mutex and a hash map
    initial_bytes = counter.value
    test_storage = torch.UntypedStorage(12_345)
    if counter.value - initial_bytes != test_storage.nbytes():
        raise UserError(f"memrepro cannot read the allocator of torch {torch.__version__}.")
    return lambda: counter.value


def call_before_profiler_start(callback: Callable[[object], None]) -> Patch:
    """Pass each `torch.autograd.profiler.profile` to `callback`. `torch.profiler` creates one."""

    def start_trace(original_start: Callable[..., Any], profiler: object) -> Any:
        callback(profiler)
        return original_start(profiler)

    return intercept_calls(torch.autograd.profiler.profile, "_start_trace", start_trace)


def is_profiler_recording() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


@contextmanager
def pause_profiler(profiler: Any) -> Iterator[None]:
    """The workload may stop `profiler` inside the block."""
    profiler.toggle_collection_dynamic(False, profiler.kineto_activities)
    try:
        yield
    finally:
        if is_profiler_recording():
            profiler.toggle_collection_dynamic(True, profiler.kineto_activities)


def get_sequence_number(node: Any) -> int:
    """Autograd numbers its nodes in the order of their creation."""
    return int(node._sequence_nr())


def iter_saved_tensors(node: Any) -> Iterator[torch.Tensor]:
    """Yield what an autograd `node` saves for the backward pass, without unpacking it."""
    node_type: type = type(node)
    for name in _get_saved_attribute_names(node_type):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # a backward pass has freed it
            continue
        for variable in saved if isinstance(saved, tuple | list) else (saved,):
            tensor = getattr(variable, "data", None)
            if not isinstance(tensor, torch.Tensor):  # the attribution's hooks pack each tensor
                tensor = getattr(tensor, "tensor", None)
            if isinstance(tensor, torch.Tensor):
                yield tensor


@cache
def _get_saved_attribute_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


# For the virtual GPU


def get_cuda_architectures() -> list[int]:
    """Return the architectures for which this torch has kernels, such as 86."""
    flags = (torch._C._cuda_getArchFlags() or "").split()
    return [int(flag.partition("_")[2].rstrip("af")) for flag in flags]


@contextmanager
def block_cuda_initialization(error_type: type[BaseException]) -> Iterator[None]:
    """After either of these two calls, torch would refuse to use CUDA in any forked process."""

    def raise_error() -> None:
        raise error_type

    with (
        replace_attribute(torch._C, "_cuda_getDeviceCount", lambda: 1),
        replace_attribute(torch._C, "_cuda_init", raise_error),
    ):
        yield


def get_function_modes() -> list[Any]:
    """Return this thread's `TorchFunctionMode`s, outermost first."""
    return list(torch.overrides._get_current_function_mode_stack())


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


@contextmanager
def remove_function_mode(mode: object) -> Iterator[None]:
    """Take `mode` off this thread's stack, from any position, and keep the other modes."""
    modes = get_function_modes()
    set_function_modes([other for other in modes if other is not mode])
    try:
        yield
    finally:
        set_function_modes(modes)


def parse_to_arguments(args: Any, kwargs: Any) -> tuple[torch.device | None, Any, bool]:
    """Return the device, dtype and `non_blocking` that `Tensor.to(*args, **kwargs)` requests."""
    return torch._C._nn._parse_to(*args, **kwargs)[:3]


@contextmanager
def replace_cuda_kernel(name: str, kernel: Callable[..., Any]) -> Iterator[None]:
    """Replace the ATen operator `name` for every caller, including C++ and the backward pass."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl(name, kernel, "CUDA")
        yield


@contextmanager
def wrap_sparse_cuda_kernel(name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Call `wrapper` with the ATen operator `name`'s kernel for COO tensors, and its arguments."""
    kernel = torch.library.get_kernel(f"aten::{name}", "SparseCUDA")

    def call_wrapper(keyset: Any, *args: Any) -> Any:
        return wrapper(partial(kernel.call_boxed, keyset), *args)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl(name, call_wrapper, "SparseCUDA", with_keyset=True)
        yield


def get_sparse_indices(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `indices`, this accepts an uncoalesced COO `tensor`."""
    return tensor._indices()


def run_flash_attention(*args: Any) -> torch.Tensor:
    """`args` are the operator's positional arguments up to `is_causal`. It supports autograd."""
    output: torch.Tensor = torch.ops.aten._flash_attention_forward(*args, False)[0]
    return output


def expose_truncated_normal() -> Patch:
    """Make modes see `trunc_normal_` as one call, like other initializers. It reads its samples."""
    original_fill = torch.nn.init._no_grad_trunc_normal_

    def trunc_normal_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.is_cpu and torch._C._is_torch_function_mode_enabled():
            return torch.overrides.handle_torch_function(trunc_normal_, (), tensor, *args, **kwargs)
        return original_fill(tensor, *args, **kwargs)

    return replace_attribute(torch.nn.init, "_no_grad_trunc_normal_", trunc_normal_)


def alias_script_builtin(function: Callable[..., Any], alias: Callable[..., Any]) -> None:
    """Let TorchScript compile a call of `alias` as it does one of `function`."""
    if operator_name := _builtins._find_builtin(function):
        _builtins._register_builtin(alias, operator_name)


def call_after_tensor_rebuild(callback: Callable[[torch.Tensor], None]) -> Patch:
    """Pass each unpickled tensor to `callback`. Modes do not see the `set_` that fills it."""
    original_rebuild: Callable[..., torch.Tensor] = torch._utils._rebuild_tensor

    def rebuild_tensor(*args: Any) -> torch.Tensor:
        callback(tensor := original_rebuild(*args))
        return tensor

    return replace_attribute(torch._utils, "_rebuild_tensor", rebuild_tensor)


def create_fake_store() -> Any:
    # This import also registers the fake backend.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()


@contextmanager
def disable_ddp_communication() -> Iterator[None]:
    """DDP would check its parameters against its peers', and wait for their gradients."""
    ddp = torch.nn.parallel.distributed
    original_forward = ddp.DistributedDataParallel.forward

    def skip_reduce(_: object, bucket):  # type: ignore[no-untyped-def]  # DDP checks any annotation
        future: Any = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not model._comm_hooks:
            model.register_comm_hook(None, skip_reduce)
        return original_forward(model, *args, **kwargs)

    with (
        replace_attribute(ddp, "_verify_param_shape_across_processes", lambda *_: None),
        replace_attribute(ddp.DistributedDataParallel, "forward", forward),
    ):
        yield


NormalizationBase = torch.nn.modules.batchnorm._NormBase
get_compiler_callback: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback
"""Returns None unless the caller runs inside `torch.compile`."""


def is_transforming_code() -> bool:
    """Return whether calls are being traced or transformed, rather than just run."""
    return _is_transform_active() or bool(torch._C._is_tracing())


def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Do what `Module.__call__` does for a module that has no `_compiled_call_impl`."""
    return module._call_impl(*args, **kwargs)


def list_graph_nodes(outputs: Iterable[Any]) -> list[Any]:
    """Return the autograd nodes that a backward pass from `outputs` reaches."""
    nodes = list(dict.fromkeys(n for output in outputs if (n := getattr(output, "grad_fn", None))))
    visited = set(nodes)
    for node in nodes:  # breadth first: the loop appends to `nodes`
        for next_node, _ in node.next_functions:
            if next_node is not None and next_node not in visited:
                visited.add(next_node)
                nodes.append(next_node)
    return nodes


def get_graph_leaves(nodes: list[Any]) -> list[torch.Tensor]:
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


def call_without_saving(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `function`, whose autograd graph then holds no tensor and allows no backward pass."""
    autograd: Any = torch._C._autograd
    if not torch.is_grad_enabled() or not autograd._saved_tensors_hooks_is_enabled():
        return function(*args, **kwargs)
    autograd._push_saved_tensors_default_hooks(type, type)
    try:
        return function(*args, **kwargs)
    finally:
        autograd._pop_saved_tensors_default_hooks()


def is_plain_optimizer_step(optimizer: torch.optim.Optimizer, step: Callable[..., Any]) -> bool:
    """Return whether `step` is one of torch's own that does the same work each time."""
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    module = step.__module__
    return module.startswith("torch.optim.") and module != "torch.optim.lbfgs" and not has_hooks


def wrap_new_threads(decorate: Callable[[Any], Any]) -> Patch:
    """Apply `decorate` to the entry point of every later thread. Modes are thread-local."""
    return wrap_attribute(threading.Thread, "_bootstrap_inner", decorate)


def _has_torch_function_without(mode: object, values: Any) -> bool:
    with remove_function_mode(mode):
        return torch._C._has_torch_function(values)


def preserve_transformer_fast_paths(mode: object) -> Patch:
    """torch's transformer layers would leave their inference path because `mode` is active."""
    replacement = partial(_has_torch_function_without, mode)
    return replace_attribute(torch.overrides, "has_torch_function", replacement)


def unwrap_has_torch_function(value: object) -> object:
    """Return `value`, or torch's function if it is that of `preserve_transformer_fast_paths`."""
    is_replacement = type(value) is partial and value.func is _has_torch_function_without
    return torch._C._has_torch_function if is_replacement else value


def skip_saved_records(should_skip: Callable[[int], bool]) -> Patch:
    """Have `torch.save` seek past each storage for whose size in bytes `should_skip` holds."""

    @contextmanager
    def open_writer(original: Any, target: Any) -> Iterator[Any]:
        def write_record(name: str, data: Any, size_bytes: int) -> None:
            if name.startswith("data/") and should_skip(size_bytes):
                writer.write_record_metadata(name, size_bytes)
            else:
                writer.write_record(name, data, size_bytes)

        can_seek = not hasattr(target, "write") or getattr(target, "seekable", bool)()
        with original(target) as writer:
            yield SimpleNamespace(write_record=write_record) if can_seek else writer

    return intercept_calls(torch.serialization, "_open_zipfile_writer", open_writer)
