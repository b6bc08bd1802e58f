"""Model-written. Calls add_norm.c, which is compiled on first use, outside the source tree."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch


@functools.cache
def _kernel():
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/add_norm.so"
        flags = ["-O3", "-march=native", "-fopenmp-simd", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, "-o", library, Path(__file__).with_suffix(".c"), "-lm"], check=True)
        kernel = ctypes.CDLL(library).add_norm
    kernel.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_int64, ctypes.c_int64, ctypes.c_float]
    kernel.restype = None
    return kernel


def _is_plain(tensor):
    """Real float32 values, in order, in main memory. While torch compiles, tensors hold no values."""
    real = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu
    return real and tensor.dtype is torch.float32 and tensor.is_contiguous()


def supports(x, residual, weight, variance_size):
    if variance_size is not None or torch.compiler.is_compiling() or not all(map(_is_plain, (x, residual, weight))):
        return False
    return x.shape == residual.shape and weight.shape == x.shape[-1:] and weight.dim() == 1 and x.numel() > 0


def run(x, residual, weight, epsilon):
    normed, summed = torch.empty_like(x), torch.empty_like(x)
    width = x.shape[-1]
    addresses = (tensor.data_ptr() for tensor in (x, residual, weight, normed, summed))
    _kernel()(*addresses, x.numel() // width, width, epsilon)
    return normed, summed
