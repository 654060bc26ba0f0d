"""The private APIs of Inductor, torch.compile's default backend.

Each patch is applied when its module is imported, which takes seconds that few workloads need.
"""

from collections.abc import Callable
from typing import Any

from memrepro.engine.compat.dynamo_internals import ContextFactory
from memrepro.engine.compat.patches import intercept_calls, replace_attribute

ModulePatches = dict[str, Callable[[Any], None]]

_CONFIG = {
    "use_static_cuda_launcher": False,  # it loads binaries through the driver
    "compile_threads": 1,  # a compiler process would not have these patches
    "autotune_in_subproc": False,
    "autotune_num_choices_displayed": 0,  # these two would print meaningless times
    "max_autotune_report_choices_stats": False,
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "autotune_remote_cache": False,
    "bundled_autotune_remote_cache": False,
}
_MAX_REGISTERS = 255
# Builds of one torch version have different assemblers. One softmax gets 43 registers from CUDA
# 12.8's and 40 from 13.0's.
_REGISTER_MARGIN = 4
# Each iteration of a benchmark allocates the same.
_ITERATION_COUNTS = {"estimation_iters": 1, "memory_warmup_iters": 0, "benchmark_iters": 1}


def configure_compiler() -> None:
    """Make Inductor compile in this process, and use no cache of graphs and no remote cache."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config

    for name, value in _CONFIG.items():
        setattr(config, name, value)
    autograd_config.enable_autograd_cache = False


def _wrap_in_context(owner: object, name: str, create_context: ContextFactory) -> None:
    def call_in_context(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with create_context():
            return function(*args, **kwargs)

    intercept_calls(owner, name, call_in_context)


def create_patches(
    *,
    around_graph: ContextFactory,
    around_constant_folding: ContextFactory,
    around_argument_backup: ContextFactory,
    around_uncertain_tuning: ContextFactory,
    around_kernel_trial: ContextFactory,
    on_padding: Callable[[], None],
) -> ModulePatches:
    """Return a patch for each module name.

    `around_graph` surrounds each run of a compiled graph, forward or backward.
    `around_constant_folding` surrounds the pass that computes constants on the GPU and reads them.
    `around_argument_backup` surrounds the autotuner's copy of mutated arguments to the host.
    `around_uncertain_tuning` surrounds autotuning that a real run may not do.
    `around_kernel_trial` surrounds the timing of each candidate of `max-autotune`.
    `on_padding` is called when a matrix product is padded, which a real run decides by timing.
    """

    def benchmark_once(benchmark: Any, *args: Any, **kwargs: Any) -> Any:
        return benchmark(*args, **kwargs | _ITERATION_COUNTS)

    def choose_padding(is_padded_faster: Any, key: str, *_: float) -> Any:
        on_padding()
        return is_padded_faster(key, 1.0, 0.0)  # padding is the choice that needs more memory

    def scale_reduction_block(scale: Any, autotuner: Any) -> None:
        """A reduction that uses many registers gets a second configuration, and so is autotuned."""
        if len(results := autotuner.compile_results) != 1:
            return  # it is autotuned anyway
        kernel = results[0].kernel

        def is_scaled(register_count: int) -> bool:
            del results[1:], autotuner.launchers[1:]
            kernel.n_regs = register_count
            scale(autotuner)
            return len(results) > 1

        if not is_scaled(_MAX_REGISTERS):
            return
        count = kernel.count_registers()
        if count and is_scaled(count):
            return
        if is_scaled(count + _REGISTER_MARGIN if count else _MAX_REGISTERS):
            _wrap_in_context(autotuner, "autotune_to_one_config", around_uncertain_tuning)

    def patch_graphs(module: Any) -> None:
        _wrap_in_context(module.CompiledFxGraph, "__call__", around_graph)

    def patch_constant_folding(module: Any) -> None:
        for name in ("__init__", "run"):
            _wrap_in_context(module.UniformValueConstantFolder, name, around_constant_folding)

    def patch_autotuner(module: Any) -> None:
        autotuner = module.CachingAutotuner
        _wrap_in_context(autotuner, "copy_args_to_cpu_if_needed", around_argument_backup)
        intercept_calls(autotuner, "_dynamic_scale_rblock", scale_reduction_block)

    def patch_benchmarks(module: Any) -> None:
        intercept_calls(module.InductorBenchmarker, "benchmark_gpu", benchmark_once)

    def patch_padding(module: Any) -> None:
        intercept_calls(module, "is_padded_faster", choose_padding)

    def patch_selection(module: Any) -> None:
        _wrap_in_context(module.AlgorithmSelectorCache, "benchmark_choice", around_kernel_trial)

    # For these two cache keys, torch would read all its sources and Triton's binaries.
    def patch_torch_hash(module: Any) -> None:
        replace_attribute(module, "build_code_hash", lambda *_: None)

    def patch_triton_hash(module: Any) -> None:
        replace_attribute(module, "triton_hash_with_backend", lambda: "VIRTUAL")

    return {
        "torch._inductor.output_code": patch_graphs,
        "torch._inductor.fx_passes.joint_graph": patch_constant_folding,
        "torch._inductor.runtime.triton_heuristics": patch_autotuner,
        "torch._inductor.runtime.benchmarking": patch_benchmarks,
        "torch._inductor.fx_passes.pad_mm": patch_padding,
        "torch._inductor.select_algorithm": patch_selection,
        "torch._inductor.codecache": patch_torch_hash,
        "torch.utils._triton": patch_triton_hash,
    }


def find_written_arguments(kernel: Any, arguments: dict[str, Any]) -> list[str]:
    """Return the names of the tensors that the Triton `kernel` may write, from its IR."""
    from torch._higher_order_ops import triton_kernel_wrap

    module: Any = triton_kernel_wrap
    is_disabled, module.log.disabled = module.log.disabled, True  # on failure it returns them all
    try:
        if hasattr(module, "identify_mutated_tensors"):  # torch 2.11
            return list(module.identify_mutated_tensors(kernel, arguments, {}))
        accesses = module.identify_accessed_tensors(kernel, arguments, {})
        return [write.name for write in accesses.read_writes.writes]
    finally:
        module.log.disabled = is_disabled
