"""Whether a server still answers as the baseline does. It needs no known answers.

Each kind of difference is counted over all launches of a stack, and held to how often the baseline differs from itself.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property, reduce

import numpy as np
from numpy.typing import NDArray

from servetune.ledger.records.readback import Readback, ServerReplies, ServerReply
from servetune.measure.probe import preamble
from servetune.verdicts.differences import Parting, distance, has_rival, is_noise, parting, shared_places

NEAR_TIE = 1.0
"""Where the baseline is steady, replies may part where its logprobs of the two tokens are this close."""
TEXT_AGREEMENT = 0.6
"""Without logprobs, the share of the baseline's agreement with itself that the short probes' words must reach."""
CHANCE = 0.002
"""A count of differences fails if an honest server would reach it less often than this."""
HARMLESS_RATE = 0.005
"""How often a harmless flag may cause a difference that the baseline never shows."""
ALONE, LOADED, SCORED, PAIRED = "short probes", "warm-up replies", "scored replies", "scored replies of its pairs"
Partings = list[Parting | None]
"""One for each reply that was compared."""


@dataclass(frozen=True)
class Symptom:
    """One kind of difference."""

    words: str
    shows: Callable[[Parting], bool]
    with_others: float
    """How often it may come by chance with each other parting that the baseline does not have."""


SYMPTOMS = (
    Symptom("are noise, or shorter than their count", lambda each: each.broken, 0.25),
    Symptom("part from the baseline's where it was no near tie", lambda each: each.tie is False, 0.05),
    AT_ONCE := Symptom("differ from their first word", lambda each: each.at_once, 0.25),
)


def degenerate(answers: Sequence[ServerReply], *, private: bool = False) -> str | None:
    """Why these are no answers at all, if most are empty, wordless or one short piece over and over."""
    broken = [answer.text for answer in answers if is_noise(answer.text)]
    if 2 * len(broken) > len(answers):
        what = "noise" if private else f"the like of {broken[0][:24]!r}"
        return f"{len(broken)} of {len(answers)} probes were answered with {what}"
    return None


@dataclass(frozen=True)
class QualityGate:
    """Judges a stack's replies against those of the session's first launch."""

    reference: Readback
    baselines: Sequence[Readback]
    """The baseline's other answers."""
    drift: float
    private: bool = False
    """Replies may echo a user's prompts, so no refusal quotes one."""
    expected: Readback | None = None
    """What a stack must answer, if not the reference. The baseline still shows how much answers vary."""

    def refusal(self, own: Sequence[Readback], incumbents: Sequence[Readback] = ()) -> str | None:
        """Why a stack's launches, the latest last, fail. `incumbents` are the other sides of its pairs."""
        if len(own[-1].answers) != len(self.reference.answers):
            return "the probes were not answered"
        noise = degenerate(own[-1].answers, private=self.private)
        if why := noise or self._drifts(own[-1], ALONE) or self._drifts(own[-1], LOADED):
            return why
        found = {kind: self._partings(self._pairs(own, kind)) for kind in (ALONE, LOADED, SCORED)}
        partners = {each.seed: each.scored for each in incumbents}
        found[PAIRED] = self._partings(
            pair for each in own for pair in _paired(partners.get(each.seed, {}), each.scored)
        )
        groups = [[kind] for kind in found if found[kind]]
        tests = ((symptom, kinds) for symptom in SYMPTOMS for kinds in (*groups, [kind for (kind,) in groups]))
        return next(filter(None, (self._too_many(*test, found) for test in tests)), None) or self._words(own[-1])

    def weakness(self, launches: int) -> str | None:
        """Says so if it would often pass a stack, over so many launches, that gets one reply in five wrong."""
        from scipy.special import bdtr

        if not any(reply.tokens for reply in self.reference.answers):
            return "the server gives no logprobs, so a reply that goes wrong after its first word can pass"
        sizes = {kind: len(_replies(self.reference, kind)) * launches for kind in (ALONE, LOADED)}
        sizes |= {SCORED: len(self.reference.scored), PAIRED: len(self.reference.scored) * (launches - 1)}
        honest = self._counts(AT_ONCE, sizes, 0, 0)
        passing, total = int((np.cumsum(honest[::-1]) >= CHANCE).sum()) - 1, sum(sizes.values())
        rate = 0.2 + 0.8 * float(honest @ np.arange(len(honest))) / total
        if (missed := bdtr(passing, total, rate)) > 0.1:
            return f"it would pass a server that gets one reply in five wrong {missed:.0%} of the time"
        if not self.reference.scored:
            return "the scored replies are sampled or not given to it, so it judges only the probes and the warm-up"
        return None

    @cached_property
    def _preamble(self) -> int:
        return preamble([reply for kind in (ALONE, LOADED) for reply in _replies(self.reference, kind).values()])

    @cached_property
    def _margin(self) -> float:
        """A near tie is wider by as much as the baseline's own logprobs move."""
        pairs = [pair for kind in (ALONE, LOADED) for pair in self._pairs(self.baselines, kind)]
        moves = [
            math.log(one.top[token] / other.top[token]) ** 2
            for pair in pairs
            for one, other in shared_places(*pair, self._preamble)
            for token in one.top.keys() & other.top.keys()
            if min(one.top[token], other.top[token]) > 0.01
        ]
        return NEAR_TIE + 4 * math.sqrt(statistics.fmean(moves or [0]))

    @cached_property
    def _usual(self) -> dict[str, Partings]:
        """How the baseline parts from itself. Pairs have no probabilities, so theirs is judged without them too."""
        usual = {kind: self._partings(self._pairs(self.baselines, kind)) for kind in (ALONE, LOADED, SCORED)}
        scored = self._pairs(self.baselines, SCORED)
        return usual | {PAIRED: self._partings((one.model_copy(update={"tokens": ()}), two) for one, two in scored)}

    @cached_property
    def _close_calls(self) -> float:
        """The share of the baseline's first tokens, or of all, that the slightest change in numerics could turn."""
        replies = [reply for kind in (LOADED, SCORED) for reply in _replies(self.reference, kind).values()]
        calls = [[has_rival(token, NEAR_TIE / 4) for token in reply.tokens if token.top] for reply in replies]
        return max(_share(each[0] for each in calls if each), _share(call for each in calls for call in each))

    def _pairs(self, readbacks: Iterable[Readback], kind: str) -> list[tuple[ServerReply, ServerReply]]:
        def held_to(each: Readback) -> Readback:
            return self.reference if any(each is own for own in self.baselines) else self.expected or self.reference

        same = (each for each in readbacks if kind != SCORED or each.seed == held_to(each).seed)
        return [pair for each in same for pair in _paired(_replies(held_to(each), kind), _replies(each, kind))]

    def _partings(self, pairs: Iterable[tuple[ServerReply, ServerReply]]) -> Partings:
        return [parting(*pair, self._margin, self._preamble) for pair in pairs]

    def _drifts(self, readback: Readback, kind: str) -> str | None:
        def distances(each: Readback) -> list[float]:
            places = (place for pair in self._pairs([each], kind) for place in shared_places(*pair, self._preamble))
            return [distance(one.top, other.top) for one, other in places]

        if not (own := distances(readback)):
            return None
        usual = list(filter(None, map(distances, self.baselines))) or [[0.0]]
        pooled = [each for launch in usual for each in launch]
        error = statistics.pstdev(pooled) * math.sqrt(1 / len(own) + 1 / len(pooled))
        allowed = self.drift + max(map(statistics.fmean, usual)) + 3 * error
        if (drift := statistics.fmean(own)) <= allowed:
            return None
        return f"in the {kind}, its token probabilities drift {drift:.3f} from the baseline's; {allowed:.3f} is allowed"

    def _too_many(self, symptom: Symptom, kinds: Sequence[str], found: dict[str, Partings]) -> str | None:
        """A workload's prompt that is sent again and goes wrong the same way counts once."""
        shown = {kind: [each for each in found[kind] if each and symptom.shows(each)] for kind in kinds}
        count = sum(len(each if kind in (ALONE, PAIRED) else set(each)) for kind, each in shown.items())
        if not count:
            return None

        def others(partings: dict[str, Partings]) -> float:
            return _share(
                bool(each) for kind in partings.values() for each in kind if not (each and symptom.shows(each))
            )

        sizes, extra = {kind: len(found[kind]) for kind in kinds}, max(0, others(found) - others(self._usual))
        turned = self._close_calls / 2 * others(found) if symptom is AT_ONCE else 0
        if self._counts(symptom, sizes, symptom.with_others * extra, turned)[count:].sum() >= CHANCE:
            return None
        first, *_ = everything = [each for kind in shown.values() for each in kind]
        what = f"{len(everything)} of {sum(sizes.values())} {kinds[0] if len(kinds) == 1 else 'replies'}"
        return f"{what} {symptom.words}" + ("" if self.private else f", as with {first.said!r} for {first.expected!r}")

    def _counts(self, symptom: Symptom, sizes: dict[str, int], extra: float, turned: float) -> NDArray[np.float64]:
        """The chance of each count of a symptom among so many honest replies of each kind.

        Two rates come on top of the baseline's: `extra`, or `turned` for pairs, whose near ties cannot be seen.
        """
        unsteady = self._margin > 1.05 * NEAR_TIE or any(each for kind in self._usual.values() for each in kind)
        parts = []
        for kind, size in sizes.items():
            seen = sum(bool(each and symptom.shows(each)) for each in self._usual[kind])
            rate = HARMLESS_RATE + max(extra, turned if kind == PAIRED else 0)
            # Half a case is shared out among the kinds, since an unsteady baseline may not have shown all that it does.
            doubt = unsteady * (1 if seen else 0.5 / len(sizes))
            parts.append(_beta_binomial(size, seen + doubt, len(self._usual[kind]) - seen + 1, min(rate, 0.99)))
        return reduce(np.convolve, parts)

    def _words(self, readback: Readback) -> str | None:
        """For probes without probabilities on either side, all that can be compared is their words."""

        def agreement(each: Readback) -> float:
            words = ([reply.text[self._preamble :].split() for reply in pair] for pair in self._pairs([each], ALONE))
            return statistics.fmean([SequenceMatcher(None, a, b, autojunk=False).ratio() for a, b in words] or [1])

        if any(reply.tokens for reply in self.reference.answers):
            return None
        needed = TEXT_AGREEMENT * min(map(agreement, self.baselines), default=1) ** 3
        own = agreement(readback)
        return f"only {own:.0%} of its words agree with the baseline's; {needed:.0%} must" if own < needed else None


def _replies(readback: Readback, kind: str) -> ServerReplies:
    alone = {str(number): reply for number, reply in enumerate(readback.answers)}
    return {ALONE: alone, LOADED: readback.loaded, SCORED: readback.scored}[kind]


def _paired(expected: ServerReplies, replies: ServerReplies) -> list[tuple[ServerReply, ServerReply]]:
    return [(expected[key], reply) for key, reply in replies.items() if key in expected and expected[key].text]


def _share(flags: Iterable[bool]) -> float:
    return statistics.fmean([*flags] or [0])


def _beta_binomial(size: int, yes: float, no: float, on_top: float) -> NDArray[np.float64]:
    """The chance of each count, if the rate is `on_top` plus one known only from so many cases of yes and no."""
    from scipy.special import betaincinv, gammaln

    levels = 1 - np.linspace(0.995, 0.005, 100) ** 3  # dense in the upper tail, which decides
    weights = np.gradient(levels) / np.gradient(levels).sum()
    rates = np.minimum(on_top + (betaincinv(yes, no, levels) if yes else 0 * levels), 1 - 1e-9)[:, None]
    counts = np.arange(size + 1)
    ways = gammaln(size + 1) - gammaln(counts + 1) - gammaln(size - counts + 1)
    return np.asarray(weights @ np.exp(ways + counts * np.log(rates) + (size - counts) * np.log1p(-rates)))
