"""The third phase: source patches."""

from functools import partial

from servetune import agents
from servetune.briefing import context, tried
from servetune.flows.run import Run, Skip, phase
from servetune.ledger.entries import OVERLAP, PATCH, REVIEW, RULING, Overlap
from servetune.memory import earlier_books
from servetune.patches import Patch, State, overlap
from servetune.proposals import as_candidate
from servetune.tasks.cached import ask
from servetune.tasks.prepare import ground_patch
from servetune.variants import Candidate
from servetune.verdicts import Ruling, Verdict

OVERLAPPING = 0.5


@phase
def integrate_patch(run: Run) -> None:
    """Grounds each patch on the stack as it then is, builds it, and keeps it if fresh pairs confirm it."""
    if not run.patches:
        raise Skip("the spec names no patches")
    for done, patch in enumerate(run.labels.unique(run.patches), 1):
        integrate(run, as_candidate(patch), patch, to_come=len(run.patches) - done)


def integrate(run: Run, candidate: Candidate, patch: Patch, to_come: int = 0) -> Ruling:
    if ruling := vetted(run, candidate, patch):
        run.bench.rule(ruling)
        return ruling
    return run.tuner.try_one(candidate, to_come)


def vetted(run: Run, candidate: Candidate, patch: Patch) -> Ruling | None:
    """Why a patch is not worth a launch. If it is, the rig can build it from here on."""
    rig, book = run.rig, run.session.book
    if patch.identity in rig.patches or not (
        patch.diff or patch.fault
    ):  # a twin, which the planner names, or only flags
        book.add(PATCH, patch, candidate.name)
        return None
    assert rig.sources
    grounding = ground_patch(rig.sources, patch, rig.patches_of(rig.config(run.tuner.stack)))
    if grounding.state is not State.APPLIES:
        return Ruling(candidate=candidate, verdict=Verdict.UNMEASURED, reason=f"{grounding.state}: {grounding.detail}")
    overlaps = _overlaps(run, patch)
    if overlaps:
        share, closest = overlaps[0]
        book.add(OVERLAP, Overlap(patch=closest.candidate.name, verdict=closest.verdict, share=share), candidate.name)
    if objection := _objection(run, patch, [ruling for _, ruling in overlaps]):
        return Ruling(
            candidate=candidate, verdict=Verdict.SKIPPED, reason=f"the critic advised against it: {objection}"
        )
    rig.patches[patch.identity] = patch
    book.add(PATCH, patch, candidate.name)
    return None


def _overlaps(run: Run, patch: Patch) -> list[tuple[float, Ruling]]:
    """The measured patches that have at least half of this one's lines, the closest and then the latest first."""
    found = []
    for book in (run.session.book, *reversed(earlier_books(run.session))):
        for name, other in book.all(PATCH).items():
            # On a replay, this session's book already has the patches that come after this one.
            met = book is not run.session.book or other.identity in run.rig.patches
            if met and other.identity != patch.identity and (share := overlap(patch, other)) >= OVERLAPPING:
                ruling = book.get(RULING, name)
                if ruling and ruling.verdict not in (Verdict.SKIPPED, Verdict.UNMEASURED):
                    found.append((share, ruling))
    return sorted(found, key=lambda pair: -pair[0])


def _objection(run: Run, patch: Patch, overlaps: list[Ruling]) -> str | None:
    """A critic that cannot tell stops nothing."""
    session, settings = run.session, run.session.spec.agents
    if not (run.adviser and settings.critic):
        return None
    question = partial(
        agents.critic,
        run.adviser,
        patch.diff,
        [tried(ruling) for ruling in overlaps],
        context(run.launcher, run.tuner.stack),
        folder=session.folder / "agents" / f"critic-{patch.identity}",
        timeout_s=session.seconds_for(60 * settings.call_minutes),
    )
    review = ask(session, REVIEW, f"critic-{patch.identity}", question)
    if review.approved is None:
        session.warn(f"{patch.name}: {review.reason}")
    return review.reason if review.approved is False else None
