"""L2 norms of tensors on the CPU that are right at any magnitude, and their pieces."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ...inspection.formats import is_dense

# Between these norms, float32 squares neither vanish nor overflow.
LOW = 1e-12
HIGH = 1e18
# Chunks bound temporary memory and the drift of a long float32 sum.
HOST_CHUNK = 2**19
FULL_PRECISION = torch.float32, torch.float64


def local(tensor: Any) -> Tensor:
    """This rank's part of a sharded tensor, or the tensor itself."""
    if type(tensor) is Tensor or type(tensor) is torch.nn.Parameter:
        return tensor  # asking for an attribute that is not there takes much longer
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def elements(tensor: Tensor) -> Tensor:
    """This rank's elements as a dense tensor with no graph, in any shape."""
    if tensor.requires_grad or type(tensor) is not Tensor:
        tensor = local(tensor.detach())
    if is_dense(tensor):
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def chunks(tensor: Tensor, size: int) -> Iterator[Tensor]:
    """Pieces of at most ``size`` elements, each real and at least float32."""
    if tensor.numel() <= size:
        real = tensor.abs() if tensor.is_complex() else tensor
        yield real if real.dtype in FULL_PRECISION else real.float()
        return
    divisible = [dim for dim, length in enumerate(tensor.shape) if length > 1]
    outermost = max(divisible, key=tensor.stride)  # keeps the pieces contiguous
    length = max(1, size * tensor.size(outermost) // tensor.numel())
    for piece in tensor.split(length, outermost):
        yield from chunks(piece, size)


def host_norm(tensor: Tensor) -> float:
    if tensor.numel() > HOST_CHUNK or tensor.dtype not in FULL_PRECISION:
        return math.hypot(*map(host_norm, chunks(tensor, HOST_CHUNK)))
    norm = vector_norm(tensor).item()
    if LOW < norm < HIGH or not tensor.numel():
        return norm
    peak = tensor.abs().max().item()
    if peak == 0 or not math.isfinite(peak):
        return peak
    peak = max(peak, torch.finfo(tensor.dtype).tiny)
    return peak * vector_norm(tensor / peak).item()
