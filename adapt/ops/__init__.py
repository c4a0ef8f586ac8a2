"""Tensor operations with device-specific kernels, equivalent to their PyTorch implementations."""
