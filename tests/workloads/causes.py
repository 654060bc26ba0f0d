"""A script whose first argument selects a usual cause of high memory. Each runs on a T4."""

import sys

import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

GIB = 2**30
WIDTH = 2048  # so a float32 row has 8 KiB, and a weight 16 MiB


def build_mlp(layer_count, width=WIDTH):
    layers = [
        nn.Sequential(nn.Linear(width, width, bias=False), nn.ReLU()) for _ in range(layer_count)
    ]
    return nn.Sequential(*layers).cuda()


def create_batch(size_bytes):
    return torch.empty(size_bytes // (4 * WIDTH), WIDTH, device="cuda")


def train(model, compute_loss, optimizer_type=torch.optim.SGD, step_count=3):
    optimizer = optimizer_type(model.parameters())
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()


def cache_weights():
    model = build_mlp(8)
    with torch.no_grad(), torch.autocast("cuda"):
        model(create_batch(2**20))


def use_ddp():
    distributed.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(build_mlp(8))
    train(model, lambda: model(create_batch(2**20)).sum())


def use_fsdp():
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("nccl")
    model = fully_shard(build_mlp(8))
    train(model, lambda: model(create_batch(2**20)).sum())


def step_adam():
    model = build_mlp(8)
    train(model, lambda: model(create_batch(2**20)).sum(), torch.optim.Adam)


def classify():
    model = nn.Sequential(nn.Linear(WIDTH, 64), nn.Linear(64, 2**15)).cuda()
    labels = torch.zeros(2**13, dtype=torch.long, device="cuda")  # so the logits have 1 GiB
    train(model, lambda: nn.functional.cross_entropy(model(create_batch(2**26)), labels))


def fill_kv_cache():
    model = build_mlp(1)
    model.register_buffer("k_cache", torch.empty(2**20))
    with torch.no_grad():
        model.cuda()(create_batch(2**20))


def infer_with_graph():
    build_mlp(8).eval()(create_batch(GIB))


def checkpoint_in_eval_mode():
    model = build_mlp(8).eval()
    model.gradient_checkpointing = True
    train(model, lambda: model(create_batch(GIB)).sum())


def checkpoint_whole_model():
    model = build_mlp(8)
    train(model, lambda: checkpoint(model, create_batch(GIB), use_reentrant=False).sum())


def fill_list():
    model, outputs = build_mlp(1), []

    def compute_loss():
        outputs.append(create_batch(4 * GIB))
        return model(create_batch(2**20)).sum()

    train(model, compute_loss, step_count=6)


def retry_in_except():
    model = build_mlp(19)

    def compute_loss():
        try:
            return model(create_batch(GIB)).sum()  # first attempt
        except torch.OutOfMemoryError:
            return model(create_batch(GIB // 4)).sum()

    train(model, compute_loss)


def split_segment():
    model, kept = build_mlp(1), []

    def compute_loss():
        create_batch(10 * GIB)
        kept[:] = [create_batch(GIB)]  # in the segment that was just freed
        return model[0][0].weight.sum()

    train(model, compute_loss)


globals()[sys.argv[1]]()
