"""Runs launches, and writes each to the ledger before it starts and after it ends."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path

from servetune.engines import Answer, flag_changes, took_effect
from servetune.errors import HostError, LaunchError, LoadError
from servetune.hosts import Host
from servetune.launch.conditions import observe, require_same, with_outputs
from servetune.launch.judge import Reference, judged, unfit_baseline
from servetune.launch.probe import evaluate, probe
from servetune.launch.rig import Rig
from servetune.launch.server import OutOfTime, Server, serving
from servetune.ledger.entries import CONDITIONS, DETAIL, LAUNCH, Cause, Detail, Launch, Outcome, Status
from servetune.load import run_round, warm_up
from servetune.planning import Order, Role
from servetune.records import digest
from servetune.session import Session
from servetune.text import tail

SCORES = {"throughput": "output_tokens_per_s", "interactivity": "interactivity_p50"}
_CAUSES = {OutOfTime: Cause.DEADLINE, HostError: Cause.HOST}


@dataclass
class _Attempt:
    """A launch in flight. Its record grows as it goes, so an abort keeps what was known by then."""

    order: Order
    host: Host
    log: Path
    record: Launch

    def note(self, **fields: object) -> None:
        self.record = self.record.model_copy(update=fields)


class Launcher:
    def __init__(self, session: Session, rig: Rig) -> None:
        self.session, self.rig = session, rig
        self.launches = session.book.all(LAUNCH)
        self._lock = threading.Lock()
        self._by_key = {launch.key: launch for launch in self.launches.values()}
        first = next((launch for launch in self.launches.values() if launch.finished), None)
        detail = first and session.book.get(DETAIL, first.id)
        self.reference = Reference(first, detail) if first and detail else None
        self.conditions = observe(rig, session.hosts[0])
        if self.reference and (recorded := session.book.get(CONDITIONS)):
            require_same(recorded, self.conditions)
            self.conditions = recorded
        session.book.add(CONDITIONS, self.conditions)

    def key(self, order: Order) -> str:
        """Equal for two launches only if the second would tell us nothing new."""
        conditions = self.conditions.model_dump(exclude={"outputs"})
        return digest(self.session.id, conditions, self.rig.identity(order.stack), order.seed, order.repeat)

    def recorded(self, key: str) -> Launch | None:
        """The latest launch with this key."""
        return self._by_key.get(key)

    def launch(self, order: Order, host: Host, stack_version: int) -> Launch:
        attempt, started = self._begin(order, host, stack_version), time.monotonic()
        try:
            self._run(attempt)
        except (LaunchError, LoadError, HostError, OutOfTime) as error:
            scrub = self.session.secrets.scrub
            cause = _CAUSES.get(type(error), Cause.SERVER)
            attempt.note(outcome=Outcome.ABORTED, cause=cause, score=None, metrics=None)
            attempt.note(failure=scrub(str(error)), log_tail=scrub(tail(attempt.log)))
        attempt.note(seconds=time.monotonic() - started)
        self._write(attempt.record)
        self.session.mark(Status.RUNNING)
        return attempt.record

    def _begin(self, order: Order, host: Host, stack_version: int) -> _Attempt:
        with self._lock:
            record = Launch(
                id=f"{max(map(int, self.launches), default=0) + 1:03}",
                key=self.key(order),
                session=self.session.id,
                flow_run=self.session.flow_run,
                phase=self.session.phase,
                role=order.role,
                group=order.group,
                candidates=tuple(candidate.name for candidate in order.stack),
                identity=self.rig.identity(order.stack),
                stack_version=stack_version,
                seed=order.seed,
                repeat=order.repeat,
                engine=self.rig.engine.name,
                engine_version=self.rig.installed.version,
                host=host.name,
                started_at=time.time(),
            )
            self.launches[record.id] = record
        return _Attempt(order, host, self.session.folder / "launches" / record.id / "server.log", record)

    def _write(self, record: Launch) -> None:
        self.session.book.add(LAUNCH, record, record.id)
        with self._lock:
            self.launches[record.id] = self._by_key[record.key] = record

    def _run(self, attempt: _Attempt) -> None:
        config, port = self.rig.config(attempt.order.stack), attempt.host.free_port()
        command = self.rig.command(config, attempt.host, port)
        attempt.note(argv=tuple(command.argv), env=dict(command.env))
        self._write(attempt.record)
        with serving(self.session, self.rig, attempt.host, config, command, port, attempt.log) as server:
            detail = self._measure(attempt, server)
            if evaluated := self._needs_evaluation(attempt):
                attempt.note(eval_score=evaluate(server))
        spec = self.session.spec
        if self.reference:
            attempt.record = judged(spec, attempt.record, detail, self.reference, evaluated=evaluated)
        elif why := unfit_baseline(spec, attempt.record, detail):
            raise LaunchError(why)
        else:
            self.reference = Reference(attempt.record, detail)
            self.conditions = with_outputs(self.conditions, observe(self.rig, attempt.host))
            self.session.book.add(CONDITIONS, self.conditions)
        self.session.book.add(DETAIL, detail, attempt.record.id)

    def _measure(self, attempt: _Attempt, server: Server) -> Detail:
        spec, seed, secrets = self.session.spec, attempt.order.seed, self.session.secrets
        warm_up(server.endpoint, spec.workload, seed, abort=server.check)
        answers = probe(server)
        settings = self.rig.engine.settings(server.endpoint.url, server.log_text(), server.endpoint.api_key)
        processes = server.process.command_lines()
        attempt.note(engine_version=settings.version or attempt.record.engine_version)
        if attempt.order.stack:
            after = [secrets.unseal(word) for word in self.rig.config(attempt.order.stack).args]
            before = [secrets.unseal(word) for word in self.rig.baseline.args]
            changes = flag_changes(self.rig.engine.dialect, before, after)
            effect = took_effect(self.rig.engine, *changes, settings, processes, port=server.port)
            attempt.note(effect=effect.model_copy(update={"reason": secrets.scrub(effect.reason)}))
            if effect.answer is Answer.NO:
                raise LaunchError(f"the change did not take effect: {effect.reason}")
        played = run_round(server.endpoint, spec.workload, seed, abort=server.check)
        if played.metrics.errors and not played.truncated:
            server.check_after_errors()
        attempt.note(
            outcome=Outcome.TRUNCATED if played.truncated else Outcome.COMPLETE,
            cause=None,
            metrics=played.metrics,
            score=getattr(played.metrics, SCORES[spec.goal]),
            warnings=("the client was the bottleneck, so the server may be faster",) if played.client_bound else (),
        )
        sealed = [[secrets.scrub(word) for word in secrets.seal_words(line)] for line in processes]
        return Detail(requests=played.requests, answers=answers, settings=settings, processes=sealed)

    def _needs_evaluation(self, attempt: _Attempt) -> bool:
        """An evaluation is slow, so it runs on the baseline, and once on each stack that is about to be kept."""
        if not self.session.spec.quality.command:
            return False
        if self.reference is None:
            return True
        with self._lock:
            passed = {
                each.identity for each in self.launches.values() if each.eval_score is not None and not each.refusal
            }
        return attempt.order.role in (Role.CONFIRM, Role.FINAL) and attempt.record.identity not in passed
