"""Candidates, and the configuration that a stack of them would run."""

from enum import StrEnum

from servetune.records import Record, digest
from servetune.variants.flags import Dialect, canonical_value, parse_flags


class Kind(StrEnum):
    VARIANT = "variant"
    PATCH = "patch"
    KERNEL = "kernel"


class Change(Record):
    """What a candidate does to the configuration beneath it."""

    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    remove_args: tuple[str, ...] = ()
    unset_env: tuple[str, ...] = ()
    patch: str | None = None
    """The identity of a source patch."""

    def __str__(self) -> str:
        settings = [f"{name}={value}" for name, value in self.env.items()]
        removals = [f"without {name}" for name in (*self.remove_args, *self.unset_env)]
        return " ".join([*settings, *self.args, *removals])


class Candidate(Record):
    name: str
    """A label, unique within its session."""
    kind: Kind = Kind.VARIANT
    change: Change
    axis: str | None = None
    """The lever or grid axis that this is one value of. Without one, it is tried as given."""
    changes_numerics: bool = False
    origin: str = "spec"
    """Who proposed it: the spec, the engine's levers, an earlier session or an agent."""


Stack = tuple[Candidate, ...]
"""Changes on top of the baseline, in order. The empty stack is the baseline."""


class Config(Record):
    """All that varies between the launches of a session."""

    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    unset_env: tuple[str, ...] = ()
    """Variables that the server must not inherit from its host."""
    patches: tuple[str, ...] = ()

    def changed(self, change: Change, dialect: Dialect) -> "Config":
        """A flag that the change names replaces every earlier use of that setting."""
        replaced = [*change.remove_args, *(flag.name for flag in parse_flags(change.args))]
        env = {name: value for name, value in self.env.items() if name not in change.unset_env} | change.env
        new_patch = [change.patch] if change.patch and change.patch not in self.patches else []
        return Config(
            args=(*dialect.without(self.args, replaced), *change.args),
            env=env,
            unset_env=tuple(sorted({*self.unset_env, *change.unset_env} - env.keys())),
            patches=(*self.patches, *new_patch),
        )

    def stacked(self, stack: Stack, dialect: Dialect) -> "Config":
        config = self
        for candidate in stack:
            config = config.changed(candidate.change, dialect)
        return config

    def identity(self, dialect: Dialect) -> str:
        """The same for all ways of writing this configuration."""
        env = {name: canonical_value(value) for name, value in self.env.items()}
        return digest(dialect.canonical(self.args), env, sorted(self.unset_env), sorted(self.patches))
