"""Exact, reproducible memory measurements of neural-network training."""

from memrepro.api import fit, leak, measure, predict
from memrepro.contract import Skip, phase
from memrepro.errors import UserError

__version__ = "0.3.0"
__all__ = ["Skip", "UserError", "fit", "leak", "measure", "phase", "predict"]
