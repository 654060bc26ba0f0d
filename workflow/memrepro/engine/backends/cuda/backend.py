"""The backends for a real GPU and for the virtual GPU. Both use torch's CUDA allocator."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from memrepro.engine.backends.base import Backend, SendFields
from memrepro.engine.backends.cuda.virtual_gpu.stub import loader
from memrepro.engine.instrumentation.out_of_memory import is_device_oom, is_host_oom
from memrepro.errors import UserError
from memrepro.schema.scenario import Scenario
from memrepro.trace.events import AllocationTracer


class CudaBackend(Backend):
    uses_host_memory = False
    supports_parallel_scenarios = False

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario

    def prepare_worker(self) -> tuple[str, ...]:
        return ("torch",)

    @contextmanager
    def activate(self, send_fields: SendFields) -> Iterator[None]:
        try:
            from memrepro.engine.backends.cuda.allocator_settings import watch_allocator_variables
            from memrepro.engine.backends.cuda.host_memory import HostMemoryTracker
        except ModuleNotFoundError as error:
            raise UserError(f"a scenario on a GPU needs torch: {error}.") from None
        self._host_memory = HostMemoryTracker()
        try:
            with self._open_device(send_fields):
                watch_allocator_variables()
                yield
        except BaseException as error:
            if is_host_oom(error) and not self.computes_values:
                send_fields({"cuda": self._allocator.read_peaks()})
            if not is_device_oom(error):
                raise
            send_fields(self._allocator.build_out_of_memory_fields(error))

    @contextmanager
    def _open_device(self, send_fields: SendFields) -> Iterator[None]:
        from memrepro.engine.backends.cuda.allocator import CudaAllocator

        if loader.is_loaded():
            raise UserError("the CUDA stub is loaded, so nothing can be measured here.")
        device_index = int(os.environ["LOCAL_RANK"]) if self._scenario.options.ranks else 0
        self._allocator = CudaAllocator(device_index, is_real=True)
        yield

    def create_tracer(self) -> AllocationTracer:
        from memrepro.engine.backends.cuda.cuda_tracer import CudaTracer

        return CudaTracer(self._allocator, self.snapshot_recorder)

    def track_host_memory(self, send_fields: SendFields) -> AbstractContextManager[None]:
        return self._host_memory.track_peak(send_fields)

    def synchronize(self) -> None:
        self._host_memory.update_pinned_bytes()
        self._allocator.synchronize()

    def read_device_usage(self) -> dict[str, int]:
        return self._allocator.read_pool_usage()

    def read_free_device_bytes(self) -> int:
        return self._allocator.read_free_bytes()


class VirtualGpuBackend(CudaBackend):
    computes_values = False
    skips_kernels = True
    supports_parallel_scenarios = True

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        # Its import takes several times as long as a prediction's steps.
        self.preloads_transformers = not scenario.options.ranks

    def prepare_worker(self) -> tuple[str, ...]:
        """The CUDA stub must be loaded before torch."""
        from memrepro.engine.backends.cuda.virtual_gpu import libraries

        libraries.load_stub()
        package = f"{__package__}.virtual_gpu"
        names = "session", "distributed", "whole_run.script_run"
        return "torch", f"{__package__}.cuda_tracer", *(f"{package}.{name}" for name in names)

    def guard_preload(self) -> AbstractContextManager[object]:
        from memrepro.engine.backends.cuda.virtual_gpu import session

        return session.guard_preload()

    @contextmanager
    def _open_device(self, send_fields: SendFields) -> Iterator[None]:
        from memrepro.engine.backends.cuda.allocator import CudaAllocator
        from memrepro.engine.backends.cuda.virtual_gpu import distributed, session
        from memrepro.engine.backends.cuda.virtual_gpu.caveats import CaveatCollector
        from memrepro.engine.backends.cuda.virtual_gpu.whole_run.script_run import ScriptRun

        collector, rank_count = CaveatCollector(), self._scenario.options.ranks
        gpu = self._scenario.gpu_spec
        assert gpu
        session.configure_device(gpu, self._scenario.options, collector)
        self._allocator = CudaAllocator(0, is_real=False)
        try:
            with ExitStack() as stack:
                if rank_count:
                    stack.enter_context(distributed.simulate_rank_zero(rank_count, collector))
                device = session.run_on_virtual_gpu(gpu, collector)
                self._end_step, mode = stack.enter_context(device)
                track_writes = partial(session.track_device_writes, mode)
                if rank_count:
                    track_writes()
                else:
                    stack.enter_context(distributed.simulate_single_rank(collector, track_writes))
                if self._scenario.covers_whole_script:
                    run = ScriptRun(self._allocator, mode, self._scenario.options, self.run_plan)
                    self.whole_run = run
                    stack.enter_context(run.install_hooks())
                yield
        finally:
            send_fields({"caveats": collector.get_caveats()})

    def read_simulation_bytes(self) -> dict[str, int]:
        from memrepro.engine.backends.cuda.virtual_gpu.values import shadow_tensors

        return shadow_tensors.estimate_overhead_bytes()

    def synchronize(self) -> None:
        self._host_memory.update_pinned_bytes()
        self._end_step()
