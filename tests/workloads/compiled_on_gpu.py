"""Compiled code, Triton kernels and CUDA graphs. Each case runs once, and asserts what it reads."""

import importlib
import math
import sys

import torch
import triton
import triton.language as tl

BLOCK_SIZE = 256


def setup(case: str, device: str = "cuda"):
    return globals()[case]


def print_window(name):
    """Print torch's peaks since its last reset, which a record ignores."""
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    print("window", name, *peaks, file=sys.stderr)


def create_sequences(count, length, width=128, requires_grad=False):
    options = {"device": "cuda", "dtype": torch.bfloat16, "requires_grad": requires_grad}
    return [torch.randn(1, length, width, **options) for _ in range(count)]


def attend(queries, keys, values):
    scale = 1 / math.sqrt(queries.shape[2])
    scores = scale * (queries @ keys.transpose(1, 2))
    positions = torch.arange(queries.shape[1], device="cuda")
    is_future = (positions[:, None] >= positions).logical_not()
    scores = scores.masked_fill(is_future, -math.inf)
    return torch.softmax(scores, 2) @ values


def compile_attention():
    inputs, [gradient] = create_sequences(3, 2048, requires_grad=True), create_sequences(1, 2048)
    compiled = torch.compile(attend, fullgraph=True)
    for name in ("cold", "warm"):
        compiled(*inputs).backward(gradient)
        print_window(name)
        for tensor in inputs:
            tensor.grad = None
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    print("cache directory", torch._inductor.codecache.cache_dir(), file=sys.stderr)


def replay_attention():
    sequences = create_sequences(4, 512, width=64)
    compiled = torch.compile(attend, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # a warm-up, the capture and two replays
        torch.cuda.reset_peak_memory_stats()
        compiled(*sequences[:3])
    print_window("replay")


@triton.jit
def add_one(source, target, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets, offsets < size) + 1, offsets < size)


def launch_kernel(source, target):
    size = target.numel()
    add_one[(triton.cdiv(size, BLOCK_SIZE),)](source, target, size, BLOCK=BLOCK_SIZE)


def benchmark_fused_attention():
    """A fused forward pass allocates only its output and one float for each row."""
    queries, *_ = create_sequences(3, 8192)

    def run_forward():
        outputs = torch.empty_like(queries), torch.empty(8192, device="cuda")
        for output in outputs:
            launch_kernel(queries, output)

    triton.testing.do_bench(run_forward, warmup=1, rep=1)
    print_window("triton")


def autotune_kernel():
    configs = [triton.Config({"BLOCK": size}) for size in (64, 128)]
    tuned = triton.autotune(configs, key=["size"], restore_value=["target"])(add_one)
    x = torch.randn(2**20, device="cuda")
    tuned[lambda meta: (2**20 // meta["BLOCK"],)](x, x, 2**20)


@triton.jit
def describe_rows(pointer, row_count, BLOCK: tl.constexpr):
    return tl.make_tensor_descriptor(pointer, [row_count, BLOCK], [BLOCK, 1], [1, BLOCK])


@triton.jit
def copy_rows(source, target, row_count, BLOCK: tl.constexpr):
    offsets = [tl.program_id(0), 0]
    row = describe_rows(source, row_count, BLOCK).load(offsets)
    describe_rows(target, row_count, BLOCK).store(offsets, row)


def copy_through_descriptors():
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    source, target = torch.empty(2, 1024, BLOCK_SIZE, device="cuda")
    copy_rows[(1024,)](source, target, 1024, BLOCK=BLOCK_SIZE)


def tune_matrix_product():
    """Inductor considers padding the second product, whose sizes are not multiples of 8."""
    matrices = [torch.empty(n, n, dtype=torch.bfloat16, device="cuda") for n in (4096, 4097)]
    options = {"max_autotune_gemm": True, "test_configs.max_mm_configs": 1}
    torch.compile(lambda: [matrix @ matrix for matrix in matrices], options=options)()


def read_kernel_output():
    counts, incremented = torch.arange(8, device="cuda"), torch.zeros(8, device="cuda").long()
    launch_kernel(counts, incremented)
    assert counts.sum() == 28
    range(incremented[3])


def read_graph_output():
    lengths, total = torch.arange(8, device="cuda"), torch.zeros(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += (torch.rand(2**23, device="cuda") * lengths[1]).sum()
    total.copy_(lengths[:1].float())
    torch.empty(2**24, device="cuda")
    graph.replay()
    assert lengths.sum() == 28
    if total.item() > 0:
        pass


def break_graph():
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    @torch.compile(backend=record_graph)
    def run_step(x, lengths, counter):
        counter += 1
        with torch.overrides.BaseTorchFunctionMode():
            x = x * math.sqrt(x.shape[1])
        torch._dynamo.graph_break()
        return x * 2 if (lengths > 0).all() else None

    lengths, counter = torch.arange(1, 4, device="cuda"), torch.zeros(1, device="cuda").long()
    for row_count in (2, 2, 3, 4, 5):
        assert run_step(torch.randn(row_count, 4, device="cuda"), lengths, counter) is not None
    print("graphs", len(graphs), file=sys.stderr)
    assert lengths.sum() == 6
    range(counter)


def page_optimizer_state():
    importlib.import_module("paged_tensors")
    weights = torch.zeros(2**20, device="cuda")
    state = importlib.import_module("bitsandbytes.functional").get_paged(2**25)
    assert state[-1] == 0 and weights.is_cuda
