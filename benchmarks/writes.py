"""Writes and renames files in the working directory: writes.py FILE_COUNT."""

import sys
from pathlib import Path

import torch

Path("checkpoints").mkdir()
for index in range(int(sys.argv[1])):
    torch.save(torch.zeros(2**14), temporary_file := Path("checkpoints/latest.tmp"))
    temporary_file.rename(f"checkpoints/{index}.pt")
