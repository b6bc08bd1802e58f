"""Draws likely explanations of the scores, by Markov chain Monte Carlo.

An explanation is a few large effects, each picked from many, on top of some diffuse parts such as noise. With fewer
launches than levers several explanations fit, and the search needs them all. The effects' own sizes are integrated out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from servetune.search.space import Floats

SIZES = np.array([0, 0.025, 0.07, 0.2, 0.55]) ** 2
"""The variances that a large effect may have."""
SWEEPS, KEPT_SWEEPS, MOST_CHAINS = 8, 3, 16


@dataclass(frozen=True)
class Diffuse:
    """A part of every score, whose standard deviation is learned. Its prior is log-normal."""

    kernel: Floats
    median: float
    spread: float


@dataclass(frozen=True)
class Sparse:
    """At most `count` of these columns have a large effect."""

    columns: Floats
    weights: Floats
    count: int
    sizes: tuple[float, ...]
    """How often each of SIZES is expected. The sizes of the other effects add to this."""


@dataclass(frozen=True)
class Explanations:
    """The first index of each array is the explanation."""

    variances: Floats
    """Of each diffuse part."""
    picks: list[NDArray[np.intp]]
    """For each sparse group, the columns that have an effect."""
    sizes: list[Floats]
    """The variances of those effects."""
    covariances: Floats
    """Of the scores."""


def explain(scores: Floats, fixed: Floats, diffuse: Sequence[Diffuse], sparse: Sequence[Sparse]) -> Explanations:
    """`fixed` is the part of the scores' covariance that is known. The same scores give the same draws."""
    chance, chains = np.random.default_rng(0), int(np.clip(12_000 // max(1, len(scores)) ** 2, 2, MOST_CHAINS))
    kernels = np.array([part.kernel.ravel() for part in diffuse])
    centres, spreads = np.log([part.median for part in diffuse]), np.array([part.spread for part in diffuse])
    logs = centres + 0.5 * spreads * chance.normal(size=(chains, len(diffuse)))
    picks = [np.zeros((chains, group.count), dtype=np.intp) for group in sparse]
    sizes = [np.zeros_like(each) for each in picks]

    def covariance(logs: Floats, known: Floats) -> Floats:
        return np.asarray(known + (np.exp(2 * logs) @ kernels).reshape(chains, *fixed.shape))

    def density(logs: Floats, known: Floats) -> Floats:
        prior: Floats = -0.5 * (((logs - centres) / spreads) ** 2).sum(axis=1)
        return prior + _log_likelihood(covariance(logs, known), scores)

    known, draws = fixed, []
    for _ in range(SWEEPS if chains == MOST_CHAINS else SWEEPS + 4):
        precision = np.asarray(np.linalg.inv(covariance(logs, known)))
        for group, own_picks, own_sizes in zip(sparse, picks, sizes, strict=True):
            _pick_again(group, own_picks, own_sizes, precision, scores, chance)
        known = fixed + sum(map(_sparse_covariance, sparse, picks, sizes))
        current = density(logs, known)
        for part in range(len(diffuse)):
            moved = logs.copy()
            moved[:, part] += 0.9 * spreads[part] * chance.normal(size=chains)
            taken = (proposed := density(moved, known)) - current > -chance.exponential(size=chains)
            logs, current = np.where(taken[:, None], moved, logs), np.where(taken, proposed, current)
        draws.append((np.exp(2 * logs), covariance(logs, known), *map(np.copy, picks), *(SIZES[s] for s in sizes)))
    variances, covariances, *rest = (np.concatenate(each) for each in zip(*draws[-KEPT_SWEEPS:], strict=True))
    return Explanations(variances, rest[: len(sparse)], rest[len(sparse) :], covariances)


def _pick_again(
    group: Sparse,
    picks: NDArray[np.intp],
    sizes: NDArray[np.intp],
    precision: Floats,
    scores: Floats,
    chance: np.random.Generator,
) -> None:
    """Takes out each effect in turn, and draws its column and size given all others. It updates its arguments."""

    def add(slot: int, sign: int) -> None:
        column, variance = group.columns.T[picks[:, slot], :, None], sign * SIZES[sizes[:, slot], None, None]
        pulled = precision @ column
        precision[...] -= (variance / (1 + variance * (column.mT @ pulled)) * pulled) @ pulled.mT
        counts[chains, sizes[:, slot]] += sign

    shares, chains = group.weights / group.weights.sum(), np.arange(len(picks))
    counts = (sizes[:, :, None] == np.arange(len(SIZES))).sum(axis=1) + np.array(group.sizes)
    for slot in range(group.count):
        add(slot, -1)
        pulled = precision @ group.columns
        shrunk = 1 + SIZES[:, None] * np.maximum(0, np.einsum("cij,ij->cj", pulled, group.columns))[:, None]
        fits = SIZES[:, None] / 2 * (scores @ pulled)[:, None] ** 2 / shrunk
        odds = np.exp(fits - fits[:, -1:].max(axis=2, keepdims=True)) / np.sqrt(shrunk) * (counts[:, :, None] * shares)
        totals = odds.reshape(len(picks), -1).cumsum(axis=1)
        drawn = (totals >= totals[:, -1:] * chance.random((len(picks), 1))).argmax(axis=1)
        sizes[:, slot], picks[:, slot] = np.divmod(drawn, len(shares))
        add(slot, 1)


def _sparse_covariance(group: Sparse, picks: NDArray[np.intp], sizes: NDArray[np.intp]) -> Floats:
    columns = group.columns.T[picks]
    return np.asarray(columns.mT * SIZES[sizes][:, None] @ columns)


def _log_likelihood(covariances: Floats, scores: Floats) -> Floats:
    """With the scores as a border, one factorisation gives both the determinant and the quadratic form."""
    size = len(scores)
    bordered = np.full((len(covariances), size + 1, size + 1), 1e12)
    bordered[:, :size, :size], bordered[:, size, :size] = covariances, scores
    factor = np.linalg.cholesky(bordered)
    diagonal = np.diagonal(factor, axis1=1, axis2=2)[:, :size]
    return np.asarray(-np.log(diagonal).sum(axis=1) - 0.5 * (factor[:, size, :size] ** 2).sum(axis=1))
