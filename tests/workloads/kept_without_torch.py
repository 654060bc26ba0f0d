"""Kinds of growth that need no torch, whose objects would slow each sample and heap snapshot."""

import collections
import ctypes
import itertools
import logging
import queue
import subprocess
import types
from multiprocessing import shared_memory

import numpy as np

CASES = {}
HISTORY = []


def register_case(function):
    CASES[function.__name__] = function
    return function


@register_case
def module_global():
    return lambda: HISTORY.append(np.ones((8, 64), np.int16))


@register_case
def data_frame():
    import pandas

    tables = {"log": pandas.DataFrame({"loss": [1.0]})}

    def step():
        rows = pandas.DataFrame({"loss": np.ones(500)})
        tables["log"] = pandas.concat([tables["log"], rows], ignore_index=True)

    return step


@register_case
def linked():
    state = types.SimpleNamespace(node=None)

    def step():
        state.node = types.SimpleNamespace(previous=state.node, value=np.ones(512))

    return step


@register_case
def array_view():
    corners = []
    return lambda: corners.append(np.ones((64, 64))[:2, :2])


@register_case
def inside_a_library():
    numbers = itertools.count()
    return lambda: logging.getLogger(f"trial{next(numbers)}")  # creates a logger


@register_case
def arrow_slices():
    import pyarrow

    slices = []
    return lambda: slices.append(pyarrow.array(range(4096)).slice(0, 4))  # creates an Arrow array


@register_case
def shared_blocks():
    blocks = []

    def step():
        blocks.append(shared_memory.SharedMemory(create=True, size=40_960))
        blocks[-1].unlink()

    return step


@register_case
def programs_never_waited_for():
    processes = []
    return lambda: processes.append(subprocess.Popen(["true"]))


@register_case
def fragmented_heap():
    """A small block remains after each large one, whose free chunk is too small for the next."""
    libc, sizes, small_blocks = ctypes.CDLL(None), itertools.count(100_000, 32), []
    libc.malloc.restype = libc.realloc.restype = ctypes.c_void_p
    for _ in range(1500):  # exhaust the heap's existing free chunks
        libc.malloc(100_000)

    def step():
        size = next(sizes)
        large, small = (ctypes.c_void_p(libc.malloc(size)) for _ in range(2))
        ctypes.memset(large, 1, size)
        small_blocks.append(libc.realloc(small, 16))
        libc.free(large)

    return step


@register_case
def filling_deque():
    frames = collections.deque(maxlen=5000)
    return lambda: frames.append(np.ones(20_000, np.uint8))


@register_case
def filling_queue():
    pending = queue.Queue(maxsize=5000)
    return lambda: pending.put(np.ones(20_000, np.uint8))


@register_case
def trimmed_list(max_length=5000):
    frames = []

    def step():
        frames.append(np.ones(20_000, np.uint8))
        if len(frames) > max_length:
            del frames[0]

    return step


@register_case
def list_with_a_length_check(warmup_length=5000):
    frames = []

    def step():
        frames.append(np.ones(20_000, np.uint8))
        if len(frames) > warmup_length:
            print(frames[0])

    return step


@register_case
def leak_beside_a_deque():
    append_frame, leaked = filling_deque(), []
    return lambda: (append_frame(), leaked.append(np.ones(300, np.uint8)))


@register_case
def released_each_epoch():
    results = []

    def step():
        results.append(np.ones(50_000, np.uint8))
        if len(results) == 45:
            results.clear()

    return step


@register_case
def touched_pages():
    pages, steps = np.zeros((4000, 16_384), np.uint8), itertools.count()
    return lambda: pages[next(steps)].fill(1)


@register_case
def runs_out_of_batches():
    batches, outputs = iter(range(90)), []
    return lambda: outputs.append(np.full(1000, next(batches)))


def setup(variant: str):
    return CASES[variant]()
