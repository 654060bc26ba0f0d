"""Calls of cuSOLVER, cuSPARSE, cuFFT, cuDNN's legacy API, NVML and CUPTI. Each case is one step."""

import os

import pynvml
import torch
import torch.nn.functional as F
from torch import linalg, nn

MIB = 2**20


def setup(case: str, device: str):
    return globals()[case]


def create_random(*shape, **options):
    return torch.randn(shape, device="cuda", requires_grad=True, **options)


def run_linear_algebra():
    for x in (create_random(600, 600), create_random(8, 24, 24, dtype=torch.complex128)):
        results = [linalg.svd(x).S, linalg.eigh(x)[0], linalg.qr(x).Q, linalg.cholesky(x)]
        results += [linalg.solve(x, x), linalg.inv(x), linalg.slogdet(x)[1], linalg.pinv(x)]
        results += [linalg.lstsq(x, x).solution, linalg.eigvals(x), x.cholesky_inverse()]
        sum(result.abs().sum() for result in results).backward()


def initialize_orthogonally():
    nn.init.orthogonal_(torch.empty(4096, 1024, device="cuda"))


def run_eigendecomposition():
    linalg.eigh(torch.empty(2048, 2048, device="cuda"))


def multiply_sparse_matrix():
    indices = (torch.arange(6000) % 1000).view(2, 3000).cuda()
    adjacency = torch.sparse_coo_tensor(indices, torch.ones(3000, device="cuda"), (1000, 1000))
    assert adjacency.coalesce().values().shape == (1000,)
    (adjacency.coalesce().to_sparse_csr() @ create_random(1000, 64)).sum().backward()


def combine_sparse_matrices():
    identity = torch.eye(100).to_sparse_csr().cuda()
    assert (identity @ identity).values().shape == (100,)
    assert (identity + identity.clone()).values().shape == (200,)


def coalesce_unknown_indices():
    indices = create_random(500, 40).argmax(1)[None]
    vector = torch.sparse_coo_tensor(indices, torch.ones(500, device="cuda"), (40,))
    assert vector.coalesce().values().shape == (40,)
    torch.sparse.mm(vector.unsqueeze(0), create_random(40, 8)).sum().backward()


def run_fft():
    torch.fft.fft(torch.empty(16, 1000, dtype=torch.complex64, device="cuda"))


def run_ctc_loss():
    targets = torch.ones(40, dtype=torch.int32)
    F.ctc_loss(create_random(100, 4, 30).log_softmax(2), targets, [100] * 4, [10] * 4).backward()


def run_channels_last_batch_norm():
    images = create_random(32, 64, 128, 128).contiguous(memory_format=torch.channels_last)
    nn.BatchNorm2d(64).cuda()(images).sum().backward()


def unroll_lstm(call_count=10):
    layer, inputs = nn.LSTM(8, 512).cuda(), create_random(50, 20, 8)
    sum(layer(inputs)[0].sum() for _ in range(call_count)).backward()


def run_lstm_once():
    unroll_lstm(call_count=1)


def query_device():
    used_bytes = torch.cuda.device_memory_used()
    tensor = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.device_memory_used() == used_bytes + tensor.nbytes
    device = pynvml.nvmlDeviceGetHandleByIndex(0)
    for version in (None, pynvml.nvmlMemory_v2):
        memory = pynvml.nvmlDeviceGetMemoryInfo(device, version)
        assert (memory.free, memory.total) == torch.cuda.mem_get_info()
    [process] = pynvml.nvmlDeviceGetComputeRunningProcesses(device)
    assert (process.pid, process.usedGpuMemory) == (os.getpid(), memory.used)
    assert pynvml.nvmlDeviceGetName(device) == torch.cuda.get_device_name()
    assert torch.cuda.utilization() == 0 < torch.cuda.temperature()
    assert torch.cuda.get_device_properties(0).L2_cache_size == 6 * MIB


def profile_step():
    with torch.profiler.profile(profile_memory=True, record_shapes=True) as profile:
        torch.ones(16 * MIB, device="cuda")
    events = {event.key: event for event in profile.key_averages()}
    assert events["aten::ones"].device_memory_usage == 64 * MIB


def query_serial_number():
    pynvml.nvmlInit()
    pynvml.nvmlDeviceGetSerial(pynvml.nvmlDeviceGetHandleByIndex(0))
