"""What all launches so far say about any stack's log score. It ranks, and never keeps.

Most levers do little and a few do much. Two may win or clash together, and near stacks score alike. The rest is no
candidate's doing: drift, prompts, host, outliers and noise. Each explanation of the launches is a Gaussian process, and
the model is their average.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from servetune.search.explanations import Diffuse, Sparse, explain
from servetune.search.features import Features
from servetune.search.space import Floats, Observation, Rows
from servetune.verdicts.estimates import Estimate

# For each diffuse part: the median of its standard deviation, and the spread of that in logs.
# Those of the small effects and of the roughness are shares of how far the scores lie from the first.
NOISE, SMALL_EFFECTS, ROUGHNESS, DRIFT = (0.015, 0.8), (0.12, 1.0), (0.45, 1.1), (0.006, 1.0)
# How often a large effect has each of explanations.SIZES.
EFFECT_SIZES, PAIR_SIZES, OUTLIER_SIZES = (0.5, 1, 1, 0.8, 0.3), (3, 0.2, 0.3, 0.2, 0.1), (3, 0.1, 0.3, 0.1, 0.02)
# Standard deviations: of a session's level, of what prompts or a host add, the least noise, and of scores at first.
LEVEL, SURROUNDINGS, LEAST_NOISE, USUAL_SCALE = 0.3, 0.015, 0.002, 0.08
# Over how many launches drift changes, and over how many switches roughness does.
DRIFT_LAUNCHES, ROUGH_WITHIN = 25, 4
MOST_PAIRS = 300


class ScoreModel:
    """The mean and the covariance of any stacks' log scores, given these observations."""

    def __init__(self, features: Features, rows: Rows, observations: Sequence[Observation]) -> None:
        self.seen, self._features, pairs = rows, features, _pairs_seen(rows)
        self._scores = np.array([each.value for each in observations]) - rows @ features.expected
        firsts = {each.session: each.value for each in reversed(observations)}
        self.first = firsts[observations[-1].session] if observations else 0
        """The first observation of the latest session. Each has a level of its own, and means are relative to this."""
        self._scores -= [firsts[each.session] for each in observations]
        self.spread = math.sqrt(((self._scores**2).sum() + USUAL_SCALE**2) / max(len(rows), 1))
        """How far the scores lie from the first."""
        shared = _same([each.prompts for each in observations]) + _same([each.host for each in observations])
        fixed = LEVEL**2 * _same([each.session for each in observations]) + SURROUNDINGS**2 * shared
        self._level = fixed[-1:].ravel()  # The next launch is taken to be like the last.
        extra = np.diag([each.extra_variance + LEAST_NOISE**2 for each in observations])
        found = explain(self._scores, fixed + extra, *self._parts(pairs))

        noise, small, self._rough, _ = found.variances.T
        each_explanation = np.arange(len(noise))[:, None]
        self._effects, alone = np.outer(small, features.weights), np.outer(noise, np.ones(len(rows)))
        np.add.at(self._effects, (each_explanation, found.picks[0]), found.sizes[0])
        self._pairs, self._pair_sizes = pairs[found.picks[1]], found.sizes[1]
        np.add.at(alone, (each_explanation, found.picks[2]), found.sizes[2])
        # An outlier in a few explanations must not widen every interval.
        self._total = found.covariances.mean(axis=0) + np.diag(np.median(alone, axis=0) - alone.mean(axis=0))
        self._whitening = np.linalg.inv(np.linalg.cholesky(found.covariances)).mT
        self._whitened = (self._scores @ self._whitening)[:, :, None]
        self._seen_columns = self._columns(rows).mT * np.hstack([self._effects, self._pair_sizes])[:, :, None]
        self.noise = math.sqrt(np.median(noise) + LEAST_NOISE**2)
        self.freedom = float(np.mean((noise + LEAST_NOISE**2) * (self._whitening**2).sum(axis=(1, 2))))
        """About how many launches speak of the noise alone."""

    def mean(self, rows: Rows) -> Floats:
        return np.asarray((self._known(rows) @ self._whitened).mean(axis=0)[:, 0] + rows @ self._features.expected)

    def moments(self, rows: Rows) -> tuple[Floats, Floats]:
        """The means, and the covariance, which holds the disagreement between the explanations too."""
        known = self._known(rows)
        means = (known @ self._whitened)[:, :, 0]
        apart, flat = means - means.mean(axis=0), np.hstack(list(known))
        covariance = self._kernel(rows, rows) + self._level[-1:].sum() + (apart.T @ apart - flat @ flat.T) / len(means)
        return means.mean(axis=0) + rows @ self._features.expected, covariance

    def gain(self, new: Rows, old: Rows) -> Estimate:
        """The mean gain of these stacks over those, not shrunk: the candidates that differ get a flat prior."""
        rows = np.vstack([new, old])
        weights = np.repeat([1 / len(new), -1 / len(old)], [len(new), len(old)])
        flat = (new != old).any(axis=0).astype(float)
        known = weights @ (self._kernel(rows, self.seen) + (rows * flat) @ self.seen.T)
        solved = np.linalg.solve(self._total + (self.seen * flat) @ self.seen.T, known)
        variance = weights @ (self._kernel(rows, rows) + (rows * flat) @ rows.T) @ weights - known @ solved
        mean = solved @ self._scores + weights @ rows @ self._features.expected
        return Estimate(float(mean), math.sqrt(max(variance, 1e-12)), self.freedom)

    def _parts(self, pairs: NDArray[np.intp]) -> tuple[list[Diffuse], list[Sparse]]:
        rows, weights, count = self.seen, self._features.weights, len(self.seen)
        times, columns = np.arange(count), rows @ self._features.effects
        diffuse = [
            Diffuse(np.eye(count), *NOISE),
            Diffuse(columns * weights @ columns.T, self.spread * SMALL_EFFECTS[0], SMALL_EFFECTS[1]),
            Diffuse(self._closeness(rows, rows), self.spread * ROUGHNESS[0], ROUGHNESS[1]),
            Diffuse(np.exp(-0.5 * (np.subtract.outer(times, times) / DRIFT_LAUNCHES) ** 2), *DRIFT),
        ]
        together = np.asarray(rows[:, pairs].all(axis=2), float)
        return diffuse, [
            Sparse(columns, weights, int(np.clip(weights.sum() / 2, 3, 12)), EFFECT_SIZES),
            Sparse(together, np.ones(len(pairs)), 2 * bool(len(pairs)), PAIR_SIZES),
            Sparse(np.eye(count), np.ones(count), min(2, count // 4), OUTLIER_SIZES),
        ]

    def _known(self, rows: Rows) -> Floats:
        """For each explanation, the whitened covariance of these stacks with the observations."""
        rough = self._rough[:, None, None] * self._closeness(rows, self.seen)
        return np.asarray((self._columns(rows) @ self._seen_columns + rough + self._level) @ self._whitening)

    def _columns(self, rows: Rows) -> Floats:
        effects = np.broadcast_to(rows @ self._features.effects, (len(self._rough), len(rows), self._effects.shape[1]))
        return np.concatenate([effects, rows.T[self._pairs].all(axis=2).mT], axis=2)

    def _kernel(self, a: Rows, b: Rows) -> Floats:
        """The prior covariance, averaged over the explanations."""
        effects, pairs = self._features.effects, self._pairs[self._pair_sizes > 0]
        sizes = self._pair_sizes[self._pair_sizes > 0] / len(self._rough)
        together = a[:, pairs].all(axis=2) * sizes @ b[:, pairs].all(axis=2).T
        alone = (a @ effects) * self._effects.mean(axis=0) @ (b @ effects).T
        return np.asarray(alone + together + self._rough.mean() * self._closeness(a, b))

    def _closeness(self, a: Rows, b: Rows) -> Floats:
        left, right = a @ self._features.places, b @ self._features.places
        distances = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
        return np.asarray(np.exp(-distances / ROUGH_WITHIN))


def _same(labels: Sequence[object]) -> Floats:
    column = np.array(labels)
    return np.asarray(column[:, None] == column, dtype=float)


def _pairs_seen(rows: Rows) -> NDArray[np.intp]:
    """The columns of each two candidates that were launched together, the most often launched first."""
    counts = np.triu(rows.T * 1.0 @ rows, 1)
    pairs = np.argwhere(counts)
    return pairs[np.argsort(-counts[counts > 0], kind="stable")[:MOST_PAIRS]]
