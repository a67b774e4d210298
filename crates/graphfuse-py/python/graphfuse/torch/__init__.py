"""PyTorch's CUDA graphs, with small kernels fused and independent ones side by side.

Write `graphfuse.torch.CUDAGraph()` where you had `torch.cuda.CUDAGraph()`, or call `enable()` to reach the graphs
that other code makes. Every result keeps its bits.
"""

from ._enable import enable
from ._graph import CUDAGraph, Verification, graphs
from ._guard.errors import StaleMemoryError
from ._profile import Profile
from ._record.hooks import accesses
from ._record.schemas import declare

__all__ = ["CUDAGraph", "Profile", "StaleMemoryError", "Verification", "accesses", "declare", "enable", "graphs"]
