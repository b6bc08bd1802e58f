"""The best stack as things stand, and the launches that would most reduce the risk of having chosen wrongly."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from servetune.planning.faults import Faults
from servetune.planning.field import Field
from servetune.planning.lab import Figure, Lab
from servetune.planning.model import Floats, Model, Rows
from servetune.variants import Candidate, Stack
from servetune.verdicts.estimates import FEWEST_PAIRS, Estimate, log_ratio, pairs_needed

Columns = NDArray[np.intp]

SURE = 3.0
"""Standard errors beyond which a choice is settled, and its candidate no longer varied."""
EARNED = 1.5
"""Standard errors by which each candidate of a joint step must contribute."""
LEAD = 1.0
"""Standard errors by which a step must lead to be worth pairs."""
PRICE = 0.01
"""A launch must promise this much gain, as a share of the noise."""
SUSPECT = 0.6


class Search:
    """A view of one moment: it is made again after every launch."""

    def __init__(self, lab: Lab, field: Field) -> None:
        self.lab, self.field = lab, field
        self.model = model = Model(lab.launches, field.candidates)
        self.faults = Faults(lab.launches, model.rows([launch.order.stack for launch in lab.launches]))
        self.bar = log_ratio(lab.budget.keep_pct)
        self._kept, self._open = model.rows([field.stack, tuple(field.open)])
        self._levers = np.array([candidate.axis is not None for candidate in field.candidates], dtype=bool)
        self._barred = model.rows(field.barred)

    @cached_property
    def step(self) -> Stack:
        """The candidates worth confirming together, if any. None rides along on the others' gain."""
        row = self._best
        while len(members := np.flatnonzero(row & self._open)):
            gains, errors = self._contrasts(self._flips(row, members), row)
            weakest = np.argmax(gains / errors)
            if -gains[weakest] / errors[weakest] >= (EARNED if len(members) > 1 else LEAD):
                break
            row = self._flips(row, members)[weakest]
        return self._additions(row)

    def gain(self, new: Stack, old: Stack) -> Estimate:
        return self.model.gain(self.model.rows([new]), self.model.rows([old]))

    def pairs_needed(self, new: Stack, old: Stack) -> int:
        """On a cautious reading, since what looks best has often been lucky."""
        gain = self.gain(new, old)
        return max(FEWEST_PAIRS + 1, pairs_needed(gain.mean - gain.error, self.model.noise))

    def loss(self, step: Stack, figure: Figure) -> tuple[Estimate, Candidate]:
        """What a step does to another figure than the score, and which of its candidates costs the most."""
        model = Model(self.lab.launches, self.field.candidates, figure)
        whole = model.rows([self.field.stacked(step)])
        without = model.rows([self.field.stacked(c for c in step if c != member) for member in step])
        return model.gain(whole, self._kept[None]), step[_first_best(model.mean(without))]

    def passes(self, stack: Stack) -> bool:
        return bool(self._safety(self.model.rows([stack]))[0] > 0.5)

    def suspects(self) -> list[Candidate]:
        """Those that probably broke a launch of several, and are to be tried alone."""
        return list(self._additions(self.faults.alone > SUSPECT))

    def next_stacks(self, count: int) -> list[Stack]:
        """Up to so many launches, or none once no launch is worth its price."""
        columns = np.flatnonzero(self._open)
        choices = self._flips(self._best, columns)
        gains, errors = self._contrasts(choices, self._best)
        # Few launches leave the noise itself in doubt, which widens every error.
        errors = errors * math.sqrt(1 + 2 / max(self.model.freedom, 0.5))
        distances = np.abs(gains - self._toll(choices) + self._toll(self._best)) / errors
        # How fast the expected loss of each choice falls with its variance.
        weights = np.exp(-0.5 * distances**2) / (2 * math.sqrt(2 * math.pi) * errors) * self._safety(choices)
        doubtful = columns[distances < SURE]
        chosen = np.empty((0, len(self._kept)), dtype=bool)

        def worth(rows: Rows) -> Floats:
            return np.asarray(weights @ self._variance_saved(choices, chosen, rows) * self._safety(rows))

        while len(doubtful) and len(chosen) < count:
            varied = self._climb(self._best, doubtful[self._levers[doubtful]], worth)
            without = self._flips(self._best, doubtful[self._best[doubtful]])
            pool = np.vstack([varied, self._best, without, self._flips(self._kept, doubtful), self._kept])
            values = worth(pool)
            if values.max() < PRICE * self.model.noise:
                break
            chosen = np.vstack([chosen, pool[_first_best(values)]])
        return [self.field.stacked(self._additions(row)) for row in chosen]

    @cached_property
    def _best(self) -> Rows:
        def merit(rows: Rows) -> Floats:
            return np.where(self._safety(rows) > 0.5, self.model.mean(rows) - self._toll(rows), -np.inf)

        return self._climb(self._kept, np.flatnonzero(self._open & self.model.seen.any(axis=0)), merit)

    def _toll(self, rows: Rows) -> Floats:
        """Each addition must reach the bar by itself."""
        return np.asarray(self.bar * (rows & self._open).sum(axis=-1))

    def _safety(self, rows: Rows) -> Floats:
        holds_barred = (~(~rows @ self._barred.T)).any(axis=1)
        return np.where(holds_barred, 0, self.faults.safety(rows))

    def _climb(self, row: Rows, columns: Columns, merit: Callable[[Rows], Floats]) -> Rows:
        for _ in range(2 * len(columns)):
            rows = np.vstack([row, self._flips(row, columns)])
            if not (best := _first_best(merit(rows))):
                break
            row = rows[best]
        return row

    def _flips(self, row: Rows, columns: Columns) -> Rows:
        """For each candidate, the stack with it switched: in for its rivals, or out for those that were kept."""
        rivals = self.field.rivals
        added = row & self._open & ~rivals[columns]
        added[np.arange(len(columns)), columns] = ~row[columns]
        return np.asarray(added | self._kept & ~(added @ rivals))

    def _contrasts(self, rows: Rows, over: Rows) -> tuple[Floats, Floats]:
        both = np.vstack([rows, over])
        mean, covariance = self.model.mean(both), self.model.covariance(both)
        variances = np.diag(covariance)[:-1] - 2 * covariance[-1, :-1] + covariance[-1, -1]
        return mean[:-1] - mean[-1], np.sqrt(np.maximum(variances, 1e-12))

    def _variance_saved(self, choices: Rows, pending: Rows, rows: Rows) -> Floats:
        """What a launch of each row, after those pending, takes off the variance of each choice against the best."""
        noise = self.model.noise**2
        covariance = self.model.covariance(np.vstack([pending, self._best, choices, rows]))
        for _ in pending:
            first = covariance[0, 1:]
            covariance = covariance[1:, 1:] - np.outer(first, first) / (covariance[0, 0] + noise)
        shared = covariance[1 : -len(rows), -len(rows) :] - covariance[0, -len(rows) :]
        return np.asarray(shared**2 / (np.diag(covariance)[-len(rows) :] + noise))

    def _additions(self, row: Rows) -> Stack:
        return tuple(self.field.candidates[column] for column in np.flatnonzero(row & self._open))


def _first_best(values: Floats) -> int:
    """Ties go to the earlier one, whatever the last bits of the arithmetic say, so that a replay chooses alike."""
    return int(np.argmax(values >= values.max() - 1e-6 * abs(values.max())))
