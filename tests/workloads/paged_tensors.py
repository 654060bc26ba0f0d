"""Provides `bitsandbytes.functional.get_paged`, as the images lack that library."""

import ctypes
import sys
from importlib.machinery import ModuleSpec

import torch


def get_paged(size_bytes):
    pointer = ctypes.c_void_p()
    allocate = ctypes.CDLL(None).cudaMallocManaged
    assert allocate(ctypes.byref(pointer), ctypes.c_size_t(size_bytes), 1) == 0
    memory = (ctypes.c_char * size_bytes).from_address(pointer.value)
    return torch.frombuffer(memory, dtype=torch.uint8)


class LibraryImporter:
    """Its modules have no file, so memrepro takes them for a library's."""

    def find_spec(self, name, *_):
        if name.startswith("bitsandbytes"):
            return ModuleSpec(name, self, origin="test", is_package=True)
        return None

    def create_module(self, _):
        return None

    def exec_module(self, module):
        module.get_paged = get_paged


sys.meta_path.insert(0, LibraryImporter())
