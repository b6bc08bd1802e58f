"""What a session takes from the workspace's earlier ones."""

from servetune.launch.launcher import Launcher
from servetune.ledger import Book
from servetune.ledger.entries import HEADLINE, OPENING, PATCH, REMEMBERED, RULING, SETTING, Names, Trend
from servetune.patches import Patch
from servetune.planning import Conditions, Earlier, Memory, since
from servetune.records import digest
from servetune.session import Session
from servetune.variants import Stack
from servetune.verdicts import Headline


def earlier_books(session: Session) -> list[Book]:
    """Those that were there when this session first asked, oldest first."""
    books = {book.session: book for book in session.workspace.books() if book.session != session.id}
    names = session.book.once(REMEMBERED, lambda: Names(names=tuple(books))).names
    return [books[name] for name in names if name in books]


def recall(launcher: Launcher) -> Memory:
    """Records what this session's verdicts hold for, and gathers those of the others."""
    session, observed = launcher.session, launcher.conditions
    ours = Conditions(
        model=observed.model,
        hardware=observed.hardware.identity,
        # Behind a script, only the running server can tell its version.
        build=digest(observed.build, launcher.reference and launcher.reference.launch.engine_version),
        # The baseline's flags hold the precision, and any of them may change what a candidate is worth.
        precision=launcher.rig.identity(()),
        workload=digest(observed.workload, session.spec.goal),
    )
    session.book.add(SETTING, ours)
    sessions = [
        Earlier(session=book.session, conditions=setting, rulings=tuple(book.all(RULING).values()), stack=_kept(book))
        for book in earlier_books(session)
        if (setting := book.get(SETTING))
    ]
    retry = session.spec.explore.retry
    if "*" in retry:
        sessions = [each.model_copy(update={"rulings": ()}) for each in sessions]
    return Memory(ours, sessions, retry)


def _kept(book: Book) -> Stack:
    headline = book.get(HEADLINE)
    return headline.stack if headline else ()


def last_session(session: Session) -> Book | None:
    """The latest earlier session of this name that reached its headline."""
    for book in reversed(earlier_books(session)):
        if (opening := book.get(OPENING)) and opening.spec.name == session.spec.name and book.get(HEADLINE):
            return book
    return None


def patches_kept_last(session: Session) -> list[Patch]:
    """So that a kernel that an agent once wrote is measured again, and not lost."""
    last = last_session(session)
    return [patch for kept in _kept(last) if (patch := last.get(PATCH, kept.name))] if last else []


def trend(session: Session, headline: Headline) -> Trend | None:
    """How the best score moved since the last session. A new build or new hardware is just what this should show."""
    last = last_session(session)
    then, now = last and last.get(SETTING), session.book.get(SETTING)
    if not (last and then and now and (before := last.get(HEADLINE))) or (then.model, then.workload) != (
        now.model,
        now.workload,
    ):
        return None
    shift = since(before, headline)
    return Trend(since=last.session, shift=shift) if shift else None
