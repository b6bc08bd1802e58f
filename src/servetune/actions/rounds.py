"""What is done with a healthy server: read it back, play its rounds, evaluate it or profile it."""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from servetune.actions.context import Setup
from servetune.candidates.variants import Config
from servetune.common.errors import BadInput, LoadError
from servetune.engines import all_flags, flag_changes, flag_effects, profiled
from servetune.engines.effect import combined
from servetune.engines.readback import CacheCounters, metric_lines
from servetune.engines.traffic import Counts, read_counts
from servetune.evidence.server_view import ServerWatch
from servetune.hosts import Command
from servetune.hosts.hardware import Device, machine_and_devices
from servetune.hosts.power import device_use
from servetune.ledger.records.candidates import Names
from servetune.ledger.records.launches import Answer, Effect, Metrics, Order, Round
from servetune.ledger.records.readback import Settings
from servetune.ledger.records.session import Conditions, Hardware
from servetune.measure import Beside, Endpoint, PlayedRound, run_round
from servetune.serving.argv import fill
from servetune.serving.jit import JitHome, cached_files, compiled_since
from servetune.serving.running import RunningServer
from servetune.serving.scripts import client_command, read_result
from servetune.session.state import State
from servetune.spec.workload import Workload
from servetune.verdicts.gates import growing_queue, round_of

PROFILE_SECONDS = 60
PROFILE_TOKENS = 16


def round_warnings(played: PlayedRound, record: Round) -> list[str]:
    found = [f"{played.behind}, so that round is not scored"] if played.behind else []
    if played.client_bound and not played.behind:
        found.append("the client was the bottleneck, so the server may be faster than it measured")
    if record.held is None and not played.behind and record.metrics.queue_growth is not None:
        breach = growing_queue(record.metrics).breach
        found += [f"{breach}, so the rate is too high or the round too short"] if breach else []
    return found


@dataclass(frozen=True)
class ServerClient:
    """Sends a session's requests to one running server."""

    setup: Setup
    state: State
    server: RunningServer
    endpoint: Endpoint

    def read_back(self, stack: Names) -> tuple[Settings, Effect | None, dict[str, Effect]]:
        """The first worker's settings, and whether flags took effect in all: the stack's, and each candidate's own."""
        engine, workers = self.setup.commands.engine, self.server.workers
        settings = [engine.settings(each.url, each.log_text(), each.api_key) for each in workers]
        found = [
            effect for each in zip(workers, settings, strict=True) for effect in self._effects_in(stack, *each).items()
        ]
        own = {}
        for member in self.state.stack(stack):
            flags = engine.dialect.canonical([*member.change.args, *member.change.remove_args])
            if effects := [effect for setting, effect in found if setting in flags]:
                own[member.name] = combined(effects)
        return settings[0], combined([effect for _, effect in found]) if found else None, own

    def _effects_in(self, stack: Names, worker: RunningServer, settings: Settings) -> dict[str, Effect]:
        commands, secrets, script = self.setup.commands, self.setup.session.secrets, self.setup.commands.script
        dialect = commands.engine.dialect
        before, after = ([secrets.unseal(word) for word in self._config_of(worker, each).args] for each in ((), stack))
        after = [fill(word, self.setup.artifact_paths) for word in after]
        if script:  # A flag that the stack removes may be one that the script holds.
            unwanted = [name for member in self.state.stack(stack) for name in member.change.remove_args]
            before += dialect.without(unwanted, dialect.canonical([*before, *after]))
        if before == after:
            return {}
        changes, port = flag_changes(dialect, before, after), worker.front.port
        host, cwd = (self.server.host, self.server.host.path(script.root / script.cwd)) if script else (None, ".")
        effects = flag_effects(
            commands.engine, *changes, settings, worker.command_lines(), port=port, script_host=host, script_cwd=cwd
        )
        for setting, effect in effects.items():
            where = f"{worker.front.name}: " if self.server.behind and effect.answer is Answer.NO else ""
            effects[setting] = Effect(answer=effect.answer, reason=where + secrets.scrub(effect.reason))
        return effects

    def devices(self, stack: Names) -> int:
        """How many devices the layout uses. With no accelerator, several processes count as the baseline did."""
        each, reference = [self._devices_of(worker, stack) for worker in self.server.workers], self.state.reference
        each *= self.state.config(stack).layout.nodes or 1
        if len(each) > 1 and self._hardware.device_count == 0:
            return (reference and reference.devices) or max(each)
        return sum(each)

    def _devices_of(self, worker: RunningServer, stack: Names) -> int:
        """By the flags of its processes and of its config file."""
        engine, config, host = self.setup.commands.engine, self._config_of(worker, stack), self.server.host
        flags = all_flags(engine, config.args, config.env, host, host.path(self.setup.commands.home))
        asked = max(filter(None, map(engine.devices, [flags, *worker.command_lines()])), default=None)
        share = worker.front.command.env.get("CUDA_VISIBLE_DEVICES") if self.server.behind else None
        visible = len(share.split(",")) if share else self._hardware.device_count
        return asked or engine.default_devices(flags, visible or 1)

    def play(self, workload: Workload, seed: int, order: Order, jit: JitHome) -> tuple[PlayedRound, Round]:
        """One round of a launch, and its record. All of a launch's rounds share one pattern of arrivals."""
        server, session = self.server, self.setup.session
        before, logged = self._cache_counters(), [(each, each.log_size()) for each in server.workers]
        files = cached_files(server.host, jit)
        use = partial(device_use, server.host, self._accelerators) if self._accelerators else None
        watch = ServerWatch([each.url for each in server.workers], server.api_key, use)

        def meanwhile() -> None:
            server.check()
            watch.sample()

        if workload.client == "aiperf" and server.host.remote:
            session.warn("aiperf reached the server through the SSH tunnel, whose delay is in every timing.")
        if workload.client == "script":
            played = self._script_round(workload)
        else:
            played = run_round(
                self.endpoint,
                workload,
                seed,
                abort=meanwhile,
                env=session.local.env,
                beside=self._beside,
                arrival_seed=order.seed,
            )
        if played.metrics.errors and not played.truncated:
            server.check_after_errors()
        cold = compiled_since(server.host, jit, files, "\n".join(each.log_text(size) for each, size in logged))
        after = before and played.metrics.cache_hit_rate is None and self._cache_counters()
        if before and after and after.total > before.total:
            rate = (after.cached - before.cached) / (after.total - before.total)
            played = played.model_copy(update={"metrics": played.metrics.model_copy(update={"cache_hit_rate": rate})})
        record = round_of(self.state.spec, workload, played, sweep=bool(order.loads))
        return played, record.model_copy(update={"cold": cold, "server": watch.view()})

    def profile(self, seed: int, folder: Path) -> None:
        """Traces a short round of the workload's shape, since a whole one would write gigabytes."""
        workload = self.state.spec.workload
        short = {
            "client": "builtin",
            "requests": workload.concurrency,
            "conversations": workload.concurrency,
            "turns": min(workload.turns, 2),
            "output_tokens": min(workload.output_tokens, PROFILE_TOKENS),
            "round_seconds": PROFILE_SECONDS,
        }
        with ExitStack() as profilers:
            for worker in self.server.workers:
                profilers.enter_context(profiled(worker.url, worker.api_key))
            brief, check = workload.closed_loop(workload.concurrency).model_copy(update=short), self.server.check
            run_round(self.endpoint, brief, seed, abort=check, beside=self._beside, most_tokens=PROFILE_TOKENS)
        self.server.host.pull(folder)

    def evaluate(self) -> float | None:
        """The score that the user's own evaluation prints on its last line. None if it fails or prints none.

        Of several numbers, such as a score and its error, none is taken: the wrong one would pass any model.
        """
        session, server, quality = self.setup.session, self.server, self.state.spec.quality
        fields = {"url": server.url, "model": self.endpoint.model}
        argv = [session.secrets.unseal(fill(word, fields)) for word in quality.command]
        command = Command(argv, {"OPENAI_API_KEY": server.api_key} if server.api_key else {}, cwd=str(session.home))
        log = server.log.with_name("evaluation.log")
        finished = session.local.run(command, session.clock.seconds_for(quality.timeout_s), log)
        session.secrets.scrub_file(log)
        server.check()
        last_line = finished.output.strip().rpartition("\n")[2]
        numbers = re.findall(r"(?<![\w.])-?\d*\.?\d+(?:[eE][+-]?\d+)?", last_line)
        return float(numbers[0]) if len(numbers) == 1 and finished.exit_code == 0 else None

    def counts(self) -> list[Counts]:
        """What each worker behind a router has served so far."""
        return [
            read_counts(each.front.name, each.front.role, metric_lines(each.url, each.api_key))
            for each in self.server.behind
            if each.front.role
        ]

    def _config_of(self, worker: RunningServer, stack: Names) -> Config:
        return self.state.config(stack).of_worker(worker.front.role or "server", self.setup.commands.engine.dialect)

    def _cache_counters(self) -> CacheCounters | None:
        """Summed over the workers that compute prompts."""
        engine, workers = self.setup.commands.engine, [w for w in self.server.workers if w.front.role != "decode"]
        counted = [counters for each in workers if (counters := engine.cache_counters(each.url, each.api_key))]
        if len(counted) < len(workers):
            return None
        return CacheCounters(cached=sum(each.cached for each in counted), total=sum(each.total for each in counted))

    @property
    def _hardware(self) -> Hardware:
        return self.state.all(Conditions)[""].hardware

    @cached_property
    def _accelerators(self) -> list[Device] | None:
        return machine_and_devices(self.server.host)[1] if self._hardware.device_count else None

    @property
    def _beside(self) -> Beside:
        return Beside(self.server.host, self.server.front.port, self.server.log.parent)

    def _script_round(self, workload: Workload) -> PlayedRound:
        """The script's own benchmark. It gives totals, and no single requests."""
        commands, server = self.setup.commands, self.server
        assert commands.script
        folder, log, host = server.log.parent, server.log.with_name("client.log"), server.host
        env, port = commands.script_env | self.state.config(()).env, server.front.port
        client = client_command(
            commands.script, host, folder, port=port, model=self.endpoint.model, workload=workload, env=env
        )
        assert client.result
        client.result.unlink(missing_ok=True)  # It may be an earlier round's.
        finished = host.run(commands.unsealed(client.command), server.clock.seconds_for(workload.round_seconds), log)
        commands.secrets.scrub_file(log)
        server.check()
        host.pull(folder)
        if finished.exit_code != 0:
            raise LoadError(f"the script's client did not finish; see {log}")
        try:
            result = read_result(client.result)
        except BadInput as error:
            raise LoadError(str(error)) from error
        if not (result.completed and result.output_tokens_per_s and result.duration_s):
            raise LoadError(f"{client.result} lacks the completed requests, the throughput or the duration")
        metrics = Metrics(
            **result.model_dump(include=set(Metrics.model_fields) - {"errors"}),
            scored=result.completed,
            errors=max(0, workload.requests - result.completed),
            output_tokens=round(result.output_tokens_per_s * result.duration_s),
        )
        return PlayedRound(requests=(), metrics=metrics)
