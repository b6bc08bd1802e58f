"""The rig: all that is fixed for a session's launches, and how a configuration becomes a command."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from servetune.engines import Engine, Installed, engine_named
from servetune.hosts import Command, Host, LocalHost
from servetune.ledger.entries import Deployment
from servetune.secrets import Secrets
from servetune.spec.model import Spec
from servetune.variants import Change, Config, Stack
from servetune.variants.flags import is_flag


class Rig:
    def __init__(self, spec: Spec, home: Path, secrets: Secrets) -> None:
        self.spec, self.home, self.secrets = spec, home, secrets
        self.engine: Engine = engine_named(spec.server.engine)
        self.installed = Installed()
        self.program, flags = split_command(spec.server.command or self.engine.command(spec.server.python or "python3"))
        self.as_written = Config(args=(*flags, *spec.server.args), env=spec.server.env)
        cache_on = Change(remove_args=self.engine.cache_off_flags if spec.workload.agentic else ())
        self.baseline = self.as_written.changed(cache_on, self.engine.dialect)

    def inspect(self, host: Host) -> None:
        """Asks the engine's program for its version and its flags."""
        self.installed = self.engine.installed(host, self.unsealed(self.command(self.baseline, host, port=0)))

    def config(self, stack: Stack) -> Config:
        return self.baseline.stacked(stack, self.engine.dialect)

    def identity(self, stack: Stack) -> str:
        return self.config(stack).identity(self.engine.dialect)

    def model_on(self, host: Host) -> str:
        """A model on this machine is sent along. Any other path or name is the host's own."""
        model = Path(self.spec.server.model)
        return host.push(model) if model.is_absolute() and model.exists() else self.spec.server.model

    def command(self, config: Config, host: Host, port: int) -> Command:
        """The server's command, with its secrets still sealed."""
        config = config.changed(self.engine.measuring(self.installed), self.engine.dialect)
        fields = {"port": str(port), "model": self.model_on(host)}
        argv = [*self.program, *config.args]
        beside_spec = [host.push(file) for file in self._files_beside_spec(argv)]
        env = {name: value for name, value in self.engine.quiet_env.items() if name not in config.unset_env}
        return Command(
            argv=[fill(word, fields) for word in argv],
            env={name: fill(value, fields) for name, value in (env | config.env).items()},
            unset_env=config.unset_env,
            cwd=host.path(self.home) if beside_spec or isinstance(host, LocalHost) else None,
        )

    def unsealed(self, command: Command) -> Command:
        env = {name: self.secrets.unseal(value) for name, value in command.env.items()}
        return Command([self.secrets.unseal(word) for word in command.argv], env, command.unset_env, command.cwd)

    def api_key(self, config: Config) -> str | None:
        uses = self.engine.dialect.canonical(config.args).get("--api-key", [])
        keys = [use[1] for use in uses if len(use) > 1]
        keys += [value for name, value in config.env.items() if name in ("VLLM_API_KEY", "LLAMA_API_KEY")]
        return self.secrets.unseal(keys[0]) if keys else None

    def deployment(self, stack: Stack) -> Deployment:
        """The stack's command, without the flags that only measuring needs."""
        config, fields = self.config(stack), {"model": self.spec.server.model}
        return Deployment(
            argv=tuple(fill(word, fields) for word in (*self.program, *config.args)),
            env={name: fill(value, fields) for name, value in config.env.items()},
            unset_env=config.unset_env,
            cwd=str(self.home),
        )

    def _files_beside_spec(self, argv: Iterable[str]) -> list[Path]:
        paths = [self.home / name for name in named_paths(argv) if not name.startswith("/")]
        return [path for path in paths if os.path.isfile(path)]  # noqa: PTH113 (Path raises for a very long word)


def split_command(command: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The program with its interpreter's options, and the server's own flags, which a variant may change."""
    interpreting = False
    for index, word in enumerate(command):
        if is_flag(word) and not interpreting and (word.startswith("--") or not _launches(command[index + 1 :])):
            return tuple(command[:index]), tuple(command[index:])
        if not is_flag(word) and command[index - 1] not in ("-X", "-W"):
            interpreting = _INTERPRETER.fullmatch(PurePosixPath(word).name) is not None
    return tuple(command), ()


_INTERPRETER = re.compile(r"python[\d.]*|(ba|da|z)?sh|node")


def _launches(words: list[str]) -> bool:
    """Whether the real program is still to come, as after `taskset -c 0`."""
    names = [PurePosixPath(word).name for word in words]
    return any(_INTERPRETER.fullmatch(name) or name in ("llama-server", "vllm", "sglang") for name in names)


def named_paths(argv: Iterable[str]) -> list[str]:
    """The words that could name a file."""
    words = (word.partition("=")[2] if is_flag(word) else word for word in argv)
    return [word for word in words if word and "\0" not in word]


def fill(word: str, fields: dict[str, str]) -> str:
    """Only our own fields are filled in, so the braces of a JSON value stay."""
    return re.sub(r"\{(\w+)\}", lambda match: fields.get(match[1], match[0]), word)
