"""Numerical building blocks: each time loop has a plain reference beside its kernels."""
