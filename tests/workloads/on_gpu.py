"""Small CUDA workloads. Each case is one step, with its own assertions."""

import copy
import ctypes
import io
import json
import math
import random
import resource
import threading

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

MIB = 2**20
retained = []


def setup(case: str, device: str):
    return globals()[case]


def create_random(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


def create_range(length):
    return torch.arange(length, device="cuda")


def allocate_bytes(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


# The allocator


def allocate_spike():
    small = allocate_bytes(1001)
    torch.empty(50_000_001, dtype=torch.uint8, device=small.device)


def reset_statistics():
    allocate_bytes(64 * MIB)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    torch.cuda.memory._record_memory_history(None)
    allocate_bytes(MIB)


def compute_gradient():
    weight = torch.ones(10**6, device="cuda", requires_grad=True)
    total = weight.expand(8, -1).sum()
    total.backward()


def multiply_matrices():
    weight = nn.Parameter(torch.ones(64, 64, device="cuda"))
    (F.linear(weight, weight, weight[0]) @ weight).sum().backward()


def allocate_workspace_size():
    allocate_bytes(32 * MIB)


def allocate_growing_blocks():
    for size in (40, 60, 80):
        allocate_bytes(size * MIB)


def allocate_too_much():
    small = allocate_bytes(3 * MIB)
    torch.empty(2**40, dtype=torch.uint8, device=small.device)


def allocate_too_much_after_matmul():
    multiply_matrices()
    allocate_bytes(2**41)


def raise_cublas_oom():
    allocate_bytes(1)
    raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


def raise_cudnn_oom():
    allocate_bytes(1)
    raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")


def leak_tensors():
    retained.append(torch.empty(65536, dtype=torch.uint8, device="cuda"))


def leak_device_memory():
    allocate_bytes(1)
    runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}")
    assert not runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(2 * MIB))


# Records of real GPUs


def run_wide_cross_entropy():
    logits = create_random(1024, 128_000, dtype=torch.bfloat16, requires_grad=True)
    targets = torch.randint(128_000, (1024,), device="cuda")
    loss = F.cross_entropy(logits, targets)
    loss.backward()


def run_wide_linear():
    layer = nn.Linear(10_000, 50_000, device="cuda")
    for _ in range(3):
        inputs = create_random(5000, 10_000)
        outputs = layer(inputs)
    return outputs


# Known values


def check_masks():
    x, mask = create_random(100, requires_grad=True), create_range(100) % 4 == 0
    assert x[mask].shape == x.masked_select(mask).shape == x[: mask.sum()].shape == (25,)
    x[mask].sum().backward()
    create_random(100)[mask] = create_random(25)
    assert torch.where(mask)[0].tolist() == list(range(0, 100, 4))
    assert mask.any() and not mask.all() and 3 in create_range(5)
    assert torch.ones(4, 8).cuda().sum(1).long().tolist() == [8] * 4


def check_sizes_from_values():
    assert (create_range(10) % 3).unique().tolist() == [0, 1, 2]
    assert (create_range(10) // 4).unique_consecutive(return_counts=True)[1].tolist() == [4, 4, 2]
    assert (create_range(10) % 3).bincount().tolist() == [4, 3, 3]
    assert F.one_hot(create_range(7)).shape == (7, 7)
    assert create_random(4, 2).repeat_interleave(create_range(4), dim=0).shape == (6, 2)
    assert copy.deepcopy(create_range(6)).view(2, 3).t().cpu().numpy().tolist() == [
        [0, 3],
        [1, 4],
        [2, 5],
    ]
    with torch.device("cuda"), torch.inference_mode():
        assert torch.arange(5).add_(1).sum().item() == 15


INTEGER_OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a.mul_(3).remainder_(11),
    lambda a, b: a.t(),
    lambda a, b: a.t_(),
    lambda a, b: a.new_tensor(b.tolist()) + torch.ones_like(b),
    lambda a, b: a.cumsum(0) % 7,
    lambda a, b: torch.where(a > b, a, b.flip(1)),
    lambda a, b: a.gather(1, b % 4),
    lambda a, b: a.sort(dim=1, stable=True).indices,
    lambda a, b: a.masked_fill_(b % 2 == 0, 5),
    lambda a, b: a.__setitem__((slice(1, 3), 0), 9) or a,
    lambda a, b: a[0].copy_(b[1].clone()).expand(4, 4).clone(),
    lambda a, b: torch.cat([a[a % 2 == 0], a[a % 2 != 0]]).view(4, 4),
    lambda a, b: torch.add(a.clone(), 1, out=b),
    lambda a, b: a.float().mul(0.5).long(),
]


def check_random_programs():
    """Seeded sequences of views, in-place writes and copies give the same values as on the CPU."""
    for seed in range(30):
        results = []
        for device in ("cpu", "cuda"):
            choose = random.Random(seed).choice
            pool = [torch.arange(n, n + 16).view(4, 4).to(device) for n in range(3)]
            for _ in range(12):
                pool.append(choose(INTEGER_OPERATIONS)(choose(pool), choose(pool)))
            results.append([tensor.tolist() for tensor in pool])
        assert results[0] == results[1], seed


def check_checkpoints():
    mask, x = create_range(10) < 4, create_random(10, requires_grad=True)

    def run_segment(x):
        assert mask.any() and x[mask].shape == (4,)
        return x[mask].sin()

    for reentrant in (True, False):
        checkpoint(run_segment, x, use_reentrant=reentrant).sum().backward()


def check_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(create_range(4).sum().item()))
    thread.start()
    thread.join()
    assert results == [6]


def check_logging():
    x = create_random(100)
    loss = x.square().mean()
    line = {"perplexity": math.exp(loss.item()), "accuracy": (x > 0).sum().item() / 100}
    print(json.dumps(line), f"{loss:.3f} {(x > 0).sum().item():d}", loss, float(loss))
    assert torch.isfinite(loss)
    print(torch.tensor([loss, loss]).mean())


def save_and_load():
    file = io.BytesIO()
    torch.save([create_range(4), torch.randn(1000, 1000), create_random(3)], file)
    known, random_tensor, _ = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    assert known.tolist() == [0, 1, 2, 3] and 0.9 < random_tensor.std() < 1.1


def check_loss_scaling():
    layer, scaler = nn.Linear(8, 8).cuda(), torch.amp.GradScaler()
    optimizer = torch.optim.AdamW(layer.parameters())
    with torch.autocast("cuda"):
        loss = layer(create_random(4, 8)).mean() * 1e-3
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(layer.parameters(), 1)
    scaler.step(optimizer)
    scaler.update()
    assert len(optimizer.state) == 2 and scaler.get_scale() == 65536


def check_data_loader():
    data = TensorDataset(torch.randn(128, 4096), torch.arange(128))
    for index, (x, y) in enumerate(DataLoader(data, 32, num_workers=2, pin_memory=True)):
        assert x.is_pinned() and 0.9 < x.std() < 1.1
        assert y.cuda(non_blocking=True)[0] == 32 * index


def check_lazy_initialization():
    table = nn.Embedding(1000, 1000, padding_idx=3).to(torch.float64)
    scaled = torch.randn(1000, 1000) * 5
    nn.init.trunc_normal_(truncated := torch.empty(1000, 1000), a=-1, b=1)
    table.weight.data.cuda()
    assert 0.9 < table.weight.std() < 1.1 and not table.weight[3].any()
    assert 4.9 < scaled.numpy().std() < 5.1 and 0.99 < truncated.max() <= 1


def move_model_from_cpu():
    """On a real GPU, these tensors would first take 2.4 GB of host memory."""
    random_tensor = nn.Parameter(torch.randn(10_000, 20_000) * 0.02)
    truncated = nn.Parameter(nn.init.trunc_normal_(torch.empty(10_000, 20_000)))
    model = nn.ParameterList([random_tensor, truncated]), nn.Linear(10_000, 20_000).half()
    nn.Sequential(*model).to("cuda", torch.bfloat16)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 700_000  # kB


def check_inference_fast_path():
    """In its fast path the layer calls none of its submodules."""
    layer = nn.TransformerEncoderLayer(64, 4, batch_first=True).cuda().eval()
    layer.linear1.forward = None
    with torch.no_grad():
        layer(create_random(2, 10, 64))


def run_other_kernels():
    create_random(10**5).sort()
    torch.multinomial(create_random(4, 10).softmax(-1), 2)
    torch.distributions.Normal(create_random(4), create_random(4).exp()).rsample()
    nn.Embedding(100, 8).cuda()(create_range(8192) % 100).sum().backward()
    torch.special.i0e(create_random(10))  # compiled at run time
    with torch.cuda.stream(torch.cuda.Stream()):
        create_random(64).record_stream(torch.cuda.default_stream())


# Unknown values


def select_by_floats():
    x = create_random(1000)
    x[x > 0]


def branch_on_tensor():
    if create_random(10).mean() > 0:
        allocate_bytes(1)


def branch_on_item():
    loss = create_random(10).mean().item() * 2
    if loss < 0.1:
        allocate_bytes(1)


def count_by_item():
    hits = (create_random(10) > 0).sum().item()
    list(range(hits))


def compare_float():
    loss = float(create_random(10).mean())
    return loss < 0.1


def select_on_host():
    scores = create_random(10).cpu()
    scores[scores > 0]


def read_array():
    return create_random(10).cpu().numpy().argmax()


def select_by_random_labels():
    labels = torch.randint(4, (100,), device="cuda")
    labels[labels == 0]


def overwrite_with_unknown():
    lengths = create_range(4)
    lengths[:2] += create_random(2, 3).argmax(1)
    int(lengths.sum())


def read_running_statistics():
    norm = nn.BatchNorm1d(4).cuda()
    norm(create_random(8, 4))
    bool(norm.running_mean.any())


def wait_for_convergence():
    x = create_random(10)
    while not x.abs().max() < 0.1:
        x = x / 2


def wait_on_float():
    error = create_random(10).abs().max()
    while float(error) > 0.1:
        error = error / 2


def fail_after_assumption():
    positive = bool(create_random(10).abs().sum() > 0)
    assert positive


# NVIDIA's libraries


def run_convolution():
    images = create_random(32, 128, 56, 56, dtype=torch.half)
    F.conv2d(images, create_random(128, 128, 3, 3, dtype=torch.half), padding=1)


def run_benchmarked_convolution():
    torch.backends.cudnn.benchmark = True
    layers = nn.Conv2d(3, 8, 3), nn.ConvTranspose2d(8, 4, 3)
    nn.Sequential(*layers).cuda()(create_random(4, 3, 32, 32)).sum().backward()


def run_convolution_with_old_cudnn():
    from memrepro.engine.backends.cuda.virtual_gpu.libraries import cudnn_graph

    cudnn_graph.MIN_VERSION = torch.backends.cudnn.version() + 1
    F.conv1d(create_random(4, 8, 32), create_random(8, 8, 3))


def run_batch_norm():
    nn.BatchNorm2d(8).cuda()(create_random(4, 8, 32, 32)).sum().backward()


def run_attention(backend):
    query = create_random(1, 4, 2048, 64, dtype=torch.half, requires_grad=True)
    with sdpa_kernel(backend):
        F.scaled_dot_product_attention(query, query, query).sum().backward()


def run_cudnn_attention():
    run_attention(SDPBackend.CUDNN_ATTENTION)


def run_flash_attention():
    run_attention(SDPBackend.FLASH_ATTENTION)


def run_rnns():
    for layer in (
        nn.LSTM(16, 32, 2, bidirectional=True, dropout=0.1),
        nn.LSTM(16, 32, 2, proj_size=8),
        nn.GRU(16, 32),
        nn.RNN(16, 32),
    ):
        weights = list(layer.cuda().parameters())
        spans = sorted((w.data_ptr(), w.data_ptr() + w.nbytes) for w in weights)
        assert [end for _, end in spans[:-1]] == [start for start, _ in spans[1:]]
        assert weights[0].untyped_storage().nbytes() == sum(w.nbytes for w in weights)
        packed = nn.utils.rnn.pack_padded_sequence(
            create_random(5, 3, 16), (5 - create_range(3)).cpu()
        )
        layer(packed)[0].data.sum().backward()


def compress_sparse_weights():
    torch._cslt_compress(create_random(64, 64, dtype=torch.half))


def catch_unsupported_call():
    x = create_random(4)
    try:
        x.untyped_storage()._share_cuda_()
    except RuntimeError:
        x + 2
