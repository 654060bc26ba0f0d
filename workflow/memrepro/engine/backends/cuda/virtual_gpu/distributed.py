"""Runs rank 0 of any world size on torch's fake process group, whose collectives send nothing."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from memrepro.common.units import format_bytes
from memrepro.engine.compat import torch_internals
from memrepro.engine.compat.patches import intercept_calls, replace_attribute
from memrepro.schema.caveat import Caveat

from .caveats import CaveatCollector

# The bound on NCCL's buffers, for its kernels and again for each process group. A group has up to
# 64 channels, each with several MiB for each protocol and peer.
_NCCL_BOUND_BYTES = 2**30


def _use_fake_backend(
    create: Callable[..., Any], group_sizes: list[int], **overrides: Any
) -> Callable[..., Any]:
    """Append to `group_sizes` the size of each new group, or -1 if rank 0 is not in it."""

    def create_group(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(create).bind(*args, **kwargs).arguments
        forwarded = {name: arguments[name] for name in ("ranks", "group_desc") if name in arguments}
        group = create(backend="fake", **forwarded, **overrides)
        group_sizes.append(dist.get_world_size(group))
        return group

    return create_group


def _build_caveat(world_size: int, group_sizes: list[int]) -> Caveat:
    bound_bytes = _NCCL_BOUND_BYTES * (1 + sum(size > 1 for size in group_sizes))
    text = (
        f"takes all {world_size} ranks to be like rank 0, and leaves out NCCL's own buffers, "
        f"at most {format_bytes(bound_bytes)}"
    )
    return Caveat(kind="one rank", direction="too low", text=text, bound_bytes=bound_bytes)


@contextmanager
def simulate_rank_zero(world_size: int, caveats: CaveatCollector) -> Iterator[None]:
    """Run as rank 0 of `world_size`, one rank per node, whichever backend the workload requests."""
    os.environ.update(WORLD_SIZE=str(world_size), RANK="0", LOCAL_WORLD_SIZE="1", LOCAL_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GROUP_RANK="0")
    os.environ.update(TORCHELASTIC_RUN_ID="virtual")
    group_sizes: list[int] = []
    options = {"rank": 0, "world_size": world_size, "store": torch_internals.create_fake_store()}
    replacements = {
        "init_process_group": _use_fake_backend(dist.init_process_group, group_sizes, **options),
        "new_group": _use_fake_backend(dist.new_group, group_sizes),
    }
    with ExitStack() as stack:
        if world_size > 1:
            stack.callback(
                lambda: caveats.other_caveats.append(_build_caveat(world_size, group_sizes))
            )
        for module in (dist, distributed_c10d, device_mesh):
            for name, function in replacements.items():
                stack.enter_context(replace_attribute(module, name, function))
        stack.enter_context(torch_internals.disable_ddp_communication())
        yield


@contextmanager
def simulate_single_rank(caveats: CaveatCollector, on_start: Callable[[], None]) -> Iterator[None]:
    """Without `ranks`, simulate a NCCL group once the workload creates one for itself alone."""

    def init_process_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        world_size = arguments.get("world_size", os.environ.get("WORLD_SIZE"))
        if str(world_size) != "1" or "nccl" not in str(arguments.get("backend") or "nccl"):
            return original(*args, **kwargs)
        if patch in patch.target.patches:  # a reference that was imported earlier may come again
            patch.undo()
            stack.enter_context(simulate_rank_zero(1, caveats))
            on_start()
        return dist.init_process_group(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(
            patch := intercept_calls(dist, "init_process_group", init_process_group)
        )
        yield
