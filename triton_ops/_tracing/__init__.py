"""Derives jit formulas from a user's PyTorch function, for `fused` and `RuleOptimizer`.

The function runs once on probe tensors. `calls` sees its PyTorch calls, and `tracer` sees the ATen
operators that they and autograd dispatch. `lowering` turns each into nodes of a `graph`, which
writes them out as Triton source. Python numbers that may change are `numbers`.
"""
