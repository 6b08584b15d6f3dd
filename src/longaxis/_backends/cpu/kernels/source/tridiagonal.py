"""Tridiagonal reduction of a symmetric matrix, and its eigenpairs. The norm must be near 1."""

import math

import numpy as np

from longaxis._backends.cpu.kernels.abi import FLOAT64_LANES as LANES
from longaxis._backends.cpu.kernels.abi import FLOAT_DTYPES
from longaxis._backends.cpu.kernels.source.simd import (
    Vector,
    accumulate,
    broadcast,
    export,
    fma,
    get_lane_count,
    get_zero_register,
    jit,
    load,
    select_negative,
    sqrt,
    store,
    sum_lanes,
)

# Replaces zero as a divisor.
TINY = 1e-30
TINY_SQUARED = TINY**2

# The (-v, -w, u) of one row, each in every lane.
type RowCoefficients = tuple[Vector, Vector, Vector]


@jit
def _broadcast_row(
    v: np.ndarray, w: np.ndarray, u: np.ndarray, i: int, like: Vector
) -> RowCoefficients:
    return broadcast(-v[i], like), broadcast(-w[i], like), broadcast(u[i], like)


@jit
def _update_row(
    a: np.ndarray,
    offset: int,
    row: RowCoefficients,
    columns: tuple[Vector, Vector, Vector],
    p: Vector,
    total: Vector,
) -> tuple[Vector, Vector]:
    """Update one vector of a row, given its columns' (v, w, u). Return the new `p` and `total`."""
    v, w, u = columns
    values = fma(row[0], w, fma(row[1], v, load(a, offset, v)))
    store(a, offset, values)
    return fma(values, row[2], p), fma(values, u, total)


@jit
def _update_and_multiply(
    a: np.ndarray, first_row: int, v: np.ndarray, w: np.ndarray, u: np.ndarray, p: np.ndarray
) -> None:
    """Compute a -= v wᵀ + w vᵀ and then p += a u, in one pass over the upper triangle.

    Both triangles of each diagonal block, a cache line wide, are kept up to date, so the row
    sums of that block are discarded: its column sums already count it.
    """
    width, lanes, zero = a.shape[1], get_lane_count(a), get_zero_register(a)
    for i in range(first_row // 4 * 4, len(a), 4):
        r0, r1 = _broadcast_row(v, w, u, i, zero), _broadcast_row(v, w, u, i + 1, zero)
        r2, r3 = _broadcast_row(v, w, u, i + 2, zero), _broadcast_row(v, w, u, i + 3, zero)
        block_start = i // lanes * lanes
        for start, stop in (block_start, block_start + lanes), (block_start + lanes, len(u)):
            s0 = s1 = s2 = s3 = zero
            for j in range(start, stop, get_lane_count(zero)):
                columns, offset = (
                    (load(v, j, zero), load(w, j, zero), load(u, j, zero)),
                    i * width + j,
                )
                pj, s0 = _update_row(a, offset, r0, columns, load(p, j, zero), s0)
                pj, s1 = _update_row(a, offset + width, r1, columns, pj, s1)
                pj, s2 = _update_row(a, offset + 2 * width, r2, columns, pj, s2)
                pj, s3 = _update_row(a, offset + 3 * width, r3, columns, pj, s3)
                store(p, j, pj)
        p[i] += sum_lanes(s0)
        p[i + 1] += sum_lanes(s1)
        p[i + 2] += sum_lanes(s2)
        p[i + 3] += sum_lanes(s3)


@jit
def _compute_dot(x: np.ndarray, y: np.ndarray, start: int) -> float:
    lanes, total = get_lane_count(x), broadcast(0, x)
    for j in range(start // lanes * lanes, len(x), lanes):
        total = fma(load(x, j, x), load(y, j, x), total)
    return sum_lanes(total)


@export("{0}[:,:] {0}[:] {0}[:] {0}[:] {0}[:] {0}[:] {0}[:] f8[:] f8[:]", zip(FLOAT_DTYPES))
def tridiagonalize(
    a: np.ndarray,
    v: np.ndarray,
    w: np.ndarray,
    u: np.ndarray,
    p: np.ndarray,
    reflectors: np.ndarray,
    tau: np.ndarray,
    diagonal: np.ndarray,
    off_diagonal: np.ndarray,
) -> None:
    """Apply Householder's method, fusing each step's rank-2 update with the next step's product.

    `v` and `w` hold the pending update, `u` the current reflector and `p` its product with `a`.
    """
    n, lanes, zero = len(diagonal), get_lane_count(a), broadcast(0, a)
    # Smaller sums of squares are negligible, and have lost digits to underflow.
    min_squared_norm = TINY_SQUARED if lanes == LANES else TINY
    for i in range(n):
        row = _broadcast_row(v, w, u, i, zero)
        for j in range(i // lanes * lanes, len(u), lanes):
            values = fma(row[1], load(v, j, a), load(a, i * a.shape[1] + j, a))
            store(u, j, fma(row[0], load(w, j, a), values))
            store(p, j, zero)
        diagonal[i] = u[i]
        if i == n - 1:
            break
        alpha, start = np.float64(u[i + 1]), max(i - lanes, 0)
        for j in range(start, i + 2):
            u[j] = 0
        squared_norm = _compute_dot(u, u, i)
        off_diagonal[i], tau[i], factor = alpha, 0, 0.0
        if squared_norm > min_squared_norm:
            beta = -math.copysign(sqrt(squared_norm + alpha * alpha), alpha)
            off_diagonal[i], tau[i], factor = beta, (beta - alpha) / beta, 1 / (alpha - beta)
        for j in range(np.uint64(i + 2), np.uint64(n)):
            u[j] *= factor
            reflectors[np.uint64(i * (n - 1) - 1) + j] = u[j]
        u[i + 1] = 1
        _update_and_multiply(a, i + 1, v, w, u, p)
        for j in range(start, i + 1):
            p[j] = 0
        correction = broadcast(-tau[i] / 2 * _compute_dot(u, p, i), a)
        for j in range(i // lanes * lanes, len(u), lanes):
            store(w, j, broadcast(tau[i], a) * fma(correction, load(u, j, a), load(p, j, a)))
        u, v = v, u


@export("f8[:] f8[:] f8[:] f8[:] f8[:] f8[:] f8[:]")
def bisect_eigenvalues(
    diagonal: np.ndarray,
    off_diagonal_squares: np.ndarray,
    radius: np.ndarray,
    ranks: np.ndarray,
    x: np.ndarray,
    pivots: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Write to `x` the eigenvalues that have `ranks` others below them, all within `radius[0]`.

    T - x has as many negative pivots as T has eigenvalues below x (Sturm sequence).
    """
    zero, step = broadcast(0, x), radius[0]
    for _ in range(54):
        for j in range(0, len(x), LANES):
            store(pivots, j, broadcast(1, x))
            store(counts, j, load(ranks, j, x))
        for i in range(len(diagonal)):
            element, square = broadcast(diagonal[i], x), broadcast(off_diagonal_squares[i], x)
            for j in range(0, len(x), LANES):
                pivot = element - load(x, j, x) - square / load(pivots, j, x)
                store(pivots, j, pivot)
                accumulate(counts, j, select_negative(pivot, broadcast(-1, x), zero))
        step /= 2
        for j in range(0, len(x), LANES):
            move = select_negative(load(counts, j, x), broadcast(-step, x), broadcast(step, x))
            accumulate(x, j, move)


@jit
def _flush_to_zero(x: Vector) -> Vector:
    """Round tiny values to zero: eigenvectors decay fast, and subnormal arithmetic is slow."""
    return x + broadcast(TINY_SQUARED, x) - broadcast(TINY_SQUARED, x)


@export("f8[:] f8[:] f8[:] f8[:] f8[:] f8[:,:]")
def solve_twisted_factorizations(
    diagonal: np.ndarray,
    off_diagonal: np.ndarray,
    values: np.ndarray,
    forward: np.ndarray,
    backward: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each eigenvalue's vector to `out`, from the twisted factorization of T - value.

    `off_diagonal` has a zero at each end. `forward` and `backward` receive the multipliers of the
    two factorizations. `values` is overwritten with the squared residual norms.
    """
    n, width = out.shape
    zero, one, tiny = broadcast(0, out), broadcast(1, out), broadcast(TINY, out)
    for k in range(0, width, LANES):
        x, upper, lower = load(values, k, out), zero, zero
        for i in range(n):
            j = n - 1 - i
            top = fma(upper, broadcast(off_diagonal[i], x), broadcast(diagonal[i], x) - x)
            bottom = fma(lower, broadcast(off_diagonal[j + 1], x), broadcast(diagonal[j], x) - x)
            upper = broadcast(-off_diagonal[i + 1], x) / (top + tiny)
            lower = broadcast(-off_diagonal[j], x) / (bottom + tiny)
            store(forward, i * LANES, upper)
            store(backward, j * LANES, lower)
            store(out, i * width + k, top)
        twist_index, min_residual, lower = zero, broadcast(np.inf, x), zero
        for i in range(n - 1, -1, -1):
            gamma = fma(lower, broadcast(off_diagonal[i + 1], x), load(out, i * width + k, x))
            residual, lower = gamma * gamma, load(backward, i * LANES, x)
            difference = residual - min_residual
            twist_index = select_negative(difference, broadcast(i, x), twist_index)
            min_residual = select_negative(difference, residual, min_residual)
        for i in range(n - 1, -1, -1):
            x = _flush_to_zero(x * load(forward, i * LANES, x))
            x = select_negative(broadcast(i, x) - twist_index, x, one)
            store(out, i * width + k, x)
        squared_norm = zero
        for i in range(n):
            x = _flush_to_zero(x * load(backward, i * LANES, x))
            x = select_negative(twist_index - broadcast(i, x), x, load(out, i * width + k, x))
            store(out, i * width + k, x)
            squared_norm = fma(x, x, squared_norm)
        store(values, k, min_residual / squared_norm)
        factor = one / sqrt(squared_norm)
        for offset in range(k, n * width, width):
            store(out, offset, load(out, offset, x) * factor)
