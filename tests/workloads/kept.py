"""One workload for each kind of growth that a leak test can diagnose, in torch's objects."""

import itertools
import types

import numpy as np
import torch

CASES = {}


def register_case(function):
    CASES[function.__name__] = function
    return function


@register_case
def two_lists():
    meter = types.SimpleNamespace(seen={"scores": [], "truth": []})

    def step():
        meter.seen["scores"].append(torch.ones(1000))
        meter.seen["truth"].append(torch.ones(1000, dtype=torch.int16))

    return step


@register_case
def concatenated():
    table = torch.zeros(0, 256)

    def step():
        nonlocal table
        table = torch.cat([table, torch.ones(2, 256)])

    return step


@register_case
def tensor_view():
    rows = []
    return lambda: rows.append(torch.ones(64, 64)[0])


@register_case
def summed_loss():
    layer, total = torch.nn.Linear(4, 4), torch.zeros(())

    def step():
        nonlocal total
        total = total + layer(torch.ones(256, 4)).square().sum()

    return step


@register_case
def cycled():
    batches = itertools.cycle(torch.ones(512) for _ in itertools.count())
    return lambda: next(batches)


class Samples(torch.utils.data.Dataset):
    def __init__(self, names=(), use_cache=False):
        self.names, self.use_cache, self.cache = names, use_cache, []

    def __len__(self):
        return len(self.names) or 10**6

    def __getitem__(self, index):
        if self.use_cache:
            self.cache.append(np.ones(4096))
        return len(self.names[index]) if self.names else 0


def _iter_worker_batches(data, **loader_options):
    return iter(torch.utils.data.DataLoader(data, batch_size=4, num_workers=1, **loader_options))


@register_case
def worker_batches():
    batches, targets = _iter_worker_batches(Samples()), []
    return lambda: targets.append(next(batches))


@register_case
def cache_in_a_worker():
    data = Samples(use_cache=True)
    batches = _iter_worker_batches(data)
    return lambda: next(batches)


@register_case
def copied_by_a_worker():
    # Each name is on a separate page, and each is read once.
    data = Samples([f"{n:5000}" for n in range(30_000)])
    batches = _iter_worker_batches(data, shuffle=True)
    return lambda: next(batches)


def setup(variant: str):
    return CASES[variant]()
