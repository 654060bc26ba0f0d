"""Shortens the startup of the Snakemake processes that `support.Project` starts."""

import atexit
import gc
import sys

# Snakemake and its Slurm plugin import these at startup, and most runs never use them.
LAZY_LIBRARIES = ("pandas", "numpy", "requests")


def is_lazy_import(importer, name, _fromlist):
    is_snakemake = str(importer).startswith(("snakemake", "smart_open"))
    return is_snakemake and name.partition(".")[0] in LAZY_LIBRARIES


gc.set_threshold(500_000)
atexit.register(gc.freeze)
if sys.version_info >= (3, 15):
    sys.set_lazy_imports_filter(is_lazy_import)
    sys.set_lazy_imports("all")
