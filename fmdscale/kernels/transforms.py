"""The orthonormal 8-point DCT and Haar transform, as matrices and across eight vectors."""

import numpy as np

from fmdscale.kernels.jit import inline
from fmdscale.kernels.simd import Eight

BLOCK = 8

DCT = np.cos(np.pi * np.outer(np.arange(BLOCK), np.arange(BLOCK) + 0.5) / BLOCK) / 2
DCT[0] /= np.sqrt(2)

HAAR = np.vstack([np.ones(8), *(np.kron(np.eye(n), np.repeat([1, -1], 4 // n)) for n in (1, 2, 4))])
HAAR /= np.linalg.norm(HAAR, axis=1, keepdims=True)

_H2, _H4, _H8 = (np.float32(length**-0.5) for length in (2, 4, 8))
_C1, _C2, _C3, _C4, _C5, _C6, _C7 = (np.float32(np.cos(k * np.pi / 16) / 2) for k in range(1, 8))


@inline
def _odd_part(a: Eight, b: Eight, c: Eight, d: Eight) -> Eight:
    """The DCT's odd 4x4 block, which is its own transpose."""
    return (
        _C1 * a + _C3 * b + _C5 * c + _C7 * d,
        _C3 * a - _C7 * b - _C1 * c - _C5 * d,
        _C5 * a - _C1 * b + _C7 * c + _C3 * d,
        _C7 * a - _C5 * b + _C3 * c - _C1 * d,
    )


@inline
def dct(x: Eight) -> Eight:
    s0, s1, s2, s3 = x[0] + x[7], x[1] + x[6], x[2] + x[5], x[3] + x[4]
    f1, f3, f5, f7 = _odd_part(x[0] - x[7], x[1] - x[6], x[2] - x[5], x[3] - x[4])
    outer, inner, wide, narrow = s0 + s3, s1 + s2, s0 - s3, s1 - s2
    f2, f6 = _C2 * wide + _C6 * narrow, _C6 * wide - _C2 * narrow
    return _C4 * (outer + inner), f1, f2, f3, _C4 * (outer - inner), f5, f6, f7


@inline
def inverse_dct(f: Eight) -> Eight:
    outer, inner = _C4 * (f[0] + f[4]), _C4 * (f[0] - f[4])
    wide, narrow = _C2 * f[2] + _C6 * f[6], _C6 * f[2] - _C2 * f[6]
    s0, s1, s2, s3 = outer + wide, inner + narrow, inner - narrow, outer - wide
    d0, d1, d2, d3 = _odd_part(f[1], f[3], f[5], f[7])
    return s0 + d0, s1 + d1, s2 + d2, s3 + d3, s3 - d3, s2 - d2, s1 - d1, s0 - d0


@inline
def haar(x: Eight) -> Eight:
    a, b, c, d = x[0] + x[1], x[2] + x[3], x[4] + x[5], x[6] + x[7]
    left, right = a + b, c + d
    coarse = _H8 * (left + right), _H8 * (left - right), _H4 * (a - b), _H4 * (c - d)
    return (*coarse, _H2 * (x[0] - x[1]), _H2 * (x[2] - x[3]), _H2 * (x[4] - x[5]), _H2 * (x[6] - x[7]))


@inline
def _butterfly(mean: Eight, scale: np.float32, detail: Eight) -> Eight:
    # Two products, so that each fuses with its sum.
    return mean + scale * detail, mean + -scale * detail


@inline
def inverse_haar(f: Eight) -> Eight:
    left, right = _butterfly(_H8 * f[0], _H8, f[1])
    (a, b), (c, d) = _butterfly(left, _H4, f[2]), _butterfly(right, _H4, f[3])
    return _butterfly(a, _H2, f[4]) + _butterfly(b, _H2, f[5]) + _butterfly(c, _H2, f[6]) + _butterfly(d, _H2, f[7])
