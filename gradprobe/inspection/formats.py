"""How a tensor holds its numbers, and in what precision a backend computes."""

from typing import Any

import torch
from torch import Tensor


def is_inexact(value: object) -> bool:
    """Whether it is a tensor whose numbers round."""
    if not isinstance(value, Tensor):
        return False
    return value.is_floating_point() or value.is_complex()


def is_dense(tensor: Tensor) -> bool:
    """Neither sparse nor nested, so that it has a shape and strides."""
    return tensor.layout is torch.strided and not tensor.is_nested


def has_rows(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.dim() > 0 and tensor.numel() > 0


def float32_setting(backend: Any) -> str:
    """Such as "ieee" or "tf32". Before 2.9, torch had only ``allow_tf32``."""
    if hasattr(backend, "fp32_precision"):
        return backend.fp32_precision
    return "tf32" if getattr(backend, "allow_tf32", False) else "ieee"
