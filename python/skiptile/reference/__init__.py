"""Slow, obvious NumPy versions of every operation, to check the kernels against.

Arithmetic is float64. Operations that only move elements keep their input's dtype. Every function
returns new arrays, and none shares code with the kernels.
"""

from . import adaptive, attention, indexed, nsa, rope, sparse24, topk, video

__all__ = ["adaptive", "attention", "indexed", "nsa", "rope", "sparse24", "topk", "video"]
