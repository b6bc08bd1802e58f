"""The candidates that a session starts with."""

from collections.abc import Iterable

from servetune.spec.model import Spec
from servetune.variants import Candidate


def variants_to_try(spec: Spec) -> list[Candidate]:
    return named_apart(spec.explore.candidates(), set())


def named_apart(candidates: Iterable[Candidate], taken: set[str]) -> list[Candidate]:
    """Numbers a candidate whose name is taken, and adds each name to `taken`."""
    renamed, uses = [], dict[str, int]()
    for candidate in candidates:
        name = candidate.name
        while name in taken:
            uses[candidate.name] = uses.get(candidate.name, 1) + 1
            name = f"{candidate.name} ({uses[candidate.name]})"
        taken.add(name)
        renamed.append(candidate.model_copy(update={"name": name}))
    return renamed
