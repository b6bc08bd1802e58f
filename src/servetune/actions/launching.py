"""Makes one launch, and writes it to the ledger before its server starts and after it has ended."""

import logging
import math
import time

from servetune.actions import rounds
from servetune.actions.context import Setup
from servetune.actions.disk import full_disk
from servetune.actions.judging import judged, reference_answers
from servetune.actions.needed_files import missing_file
from servetune.actions.nodes import other_nodes
from servetune.actions.preparing import prepared
from servetune.actions.probing import Probed, probe, ready_prober
from servetune.actions.tables import launch_lookups, table_effect
from servetune.candidates.patches import Watch, watch
from servetune.candidates.variants import Config
from servetune.common.errors import (
    BadInput,
    HostError,
    HostPaused,
    LaunchError,
    LoadError,
    OutOfTime,
    PatchError,
    SessionFailed,
    StartError,
    Stopping,
)
from servetune.common.secrets import Secrets
from servetune.common.text import tail
from servetune.engines import too_many_for_workers
from servetune.engines.effect import combined
from servetune.engines.traffic import Counts, traffic_effect
from servetune.evidence.crashes import crash_cause
from servetune.hosts import Host
from servetune.ledger.records import Entry
from servetune.ledger.records.candidates import Change
from servetune.ledger.records.launches import Answer, Cause, Comparison, Launch, Order, Requests, Role, StartedProcess
from servetune.ledger.records.readback import Readback, ServerReplies, again
from servetune.ledger.records.session import Caveat, Conditions, Estimates
from servetune.measure import PlayedRound, write_export
from servetune.measure.probe import Prober
from servetune.measure.quotes import Quotes
from servetune.measure.shortening import short_metrics, short_names, shortened
from servetune.serving.conditions import observe
from servetune.serving.jit import JitHome
from servetune.serving.layouts import measured_layout
from servetune.serving.running import serving
from servetune.session import starts
from servetune.session.so_far import so_far
from servetune.session.state import State
from servetune.verdicts.launch_gates import Measurement, unfit_baseline
from servetune.verdicts.objectives import OBJECTIVES, device_share
from servetune.verdicts.objectives.base import SingleRound
from servetune.verdicts.sweep import SweepObjective

log = logging.getLogger(__name__)
_CAUSES: dict[type, Cause] = {OutOfTime: Cause.DEADLINE, HostError: Cause.HOST, HostPaused: Cause.PAUSE}
MOST_PAUSES = 3
"""After so many launches in a row were lost to a pause, the next one counts with a warning."""


class Launcher:
    """Carries out one order. Its record grows as it goes, so an aborted launch keeps what was known by then."""

    def __init__(self, setup: Setup, state: State, order: Order, host: Host) -> None:
        self.setup, self.session, self.host = setup, setup.session, host
        self.state = state.after(self.session.entries_after(state))  # Other launches of the same action may have ended.
        self.config, self.conditions = self.state.config(order.candidates), self.state.all(Conditions)[""]
        self.launch = Launch(
            **dict(order),
            id=f"{next(setup.launch_numbers):03}",
            flow_run=self.session.flow_run,
            phase=state.phase,
            engine_version=setup.commands.installed.version,
            host=host.name,
            started_at=time.time(),
        )
        self.folder = self.session.launch_folder(self.launch.id)
        self.quotes = Quotes(state.spec.workload, order.seed)
        self.stop: str | None = None
        """Why the session cannot go on."""

    def run(self) -> Launch:
        clock, scrub = self.session.clock, self.session.secrets.scrub
        log.debug("%s", self._status(f"{self.launch.role} {self.launch.label}"), extra={"status": True})
        try:
            entries = self._serve_and_measure()
        except (LaunchError, LoadError, PatchError, HostError, HostPaused, OutOfTime) as error:
            if clock.stopping.is_set():  # We ended its build or its server, so the fault is not the candidate's.
                raise Stopping("the session was cancelled") from error
            entries = []
            self._abort(error)
        outputs = [self.session.home / name for name in self.conditions.outputs]
        if (self.launch.failure or self.launch.refusal) and (gone := missing_file(self.setup.files, outputs)):
            entries, self.stop = [], f"{gone}, which the spec names, is gone; put it back, and retry or resume"
            self._note(cause=Cause.HOST, failure=self.stop, failed_to_start=False, score=None, refusal=None)
        entries += starts.cleared(self.state, self.launch) if self.launch.started else []
        self._note(seconds=time.time() - self.launch.started_at)
        launch, unit = self.launch, OBJECTIVES[self.state.spec.goal].unit
        said = launch.failure or launch.refusal or (f"{launch.score:.4g} {unit}" if launch.score else launch.outcome)
        said += " in a short round" * launch.short
        caveats = [Caveat(text=scrub(f"launch {launch.id} ({launch.label}): {text}")) for text in launch.warnings]
        self.session.record(*entries, launch, *caveats)
        log.info("%s", self._status(f"launch {launch.id} ({launch.role}) {launch.label}: {said}"))
        if self.stop:
            raise SessionFailed(self.stop)
        return launch

    def _abort(self, error: Exception) -> None:
        """Notes the failure and its cause. One that no candidate can be to blame for also stops the session."""

        def scrub(text: str) -> str:
            return self.quotes.withheld(self.session.secrets.scrub(text))

        server_log, state = self.folder / "server.log", self.state
        self._note(failure=scrub(str(error)), log_tail=scrub(tail(server_log)), crash=scrub(crash_cause(server_log)))
        cause = Cause.DEADLINE if self.session.clock.out_of_time() else _CAUSES.get(type(error), Cause.SERVER)
        self._note(cause=cause, score=None, failed_to_start=cause is Cause.SERVER and isinstance(error, StartError))
        if cause is not Cause.DEADLINE and (gone := self.host.gone()):
            self._note(cause=Cause.HOST, failure=gone, failed_to_start=False)
            self.stop = gone
        elif cause in (Cause.SERVER, Cause.HOST) and (full := full_disk(self.session, state, self.launch)):
            self._note(cause=Cause.HOST, failure=full, failed_to_start=False)
            self.stop = f"{full}; free some space, and resume"
        elif self.launch.failed_to_start and not starts.is_last_try(state, self.launch):
            self._note(cause=Cause.START)
        elif (
            self.launch.failed_to_start
            and state.reference
            and not self.launch.candidates
            and state.budget.launches != 1
        ):
            self.stop = f"the baseline no longer starts on {self.host.name}: {self.launch.fault}"
            self._note(cause=Cause.HOST)

    def _serve_and_measure(self) -> list[Entry]:
        if self.state.reference and (self.session.clock.out_of_time() or self.state.budget.launches == 0):
            raise OutOfTime("the budget was spent")
        config = self._take_prepared()
        setup, commands, host = self.setup, self.setup.commands, self.host
        workers = commands.in_force(config).workers_args(commands.engine.dialect)
        if why := too_many_for_workers(commands.engine, workers, self.conditions.hardware):
            raise LaunchError(why)
        if tree := setup.tree(self.state, self.launch.candidates):
            setup.builder.build(tree, host)
        jit, dialect = setup.builder.jit_home(config, host), commands.engine.dialect
        config = config.changed(Change(env={k: path for k, path in jit.env.items() if k not in config.env}), dialect)
        if profiling := self.launch.role is Role.PROFILE:
            (self.folder / "trace").mkdir(parents=True, exist_ok=True)
            tracing = commands.engine.profiling(host.push(self.folder / "trace"), commands.installed)
            config = config.changed(tracing or Change(), dialect)
        others = other_nodes(setup, self.config, tree, host, self._warn)
        layout = measured_layout(commands, config, tree, host, self.folder, others)
        processes = tuple(
            StartedProcess(name=p.name, argv=tuple(p.command.argv), env=dict(p.command.env)) for p in layout
        )
        self._note(started_at=time.time())  # A build is paid once, and is no part of a launch's price.
        if pause_s := starts.pause_before(self.state, self.launch):
            self.session.clock.sleep(pause_s)
        if warning := setup.memory.await_drained(host, self.session.clock):
            self._warn(warning)
        self._note(processes=processes, source=tree and tree.digest)
        self.session.ledger.append(self.launch)

        proved = {launch.source for launch in self.state.all(Launch).values() if launch.proof}
        unproved = tree and config.patches and tree.digest not in proved
        doubted = tree and setup.builder.may_run_another_build(tree, host)
        reads = watch(tree, host) if tree and (unproved or doubted) else None
        reference, since = reference_answers(self.session, self.state), time.time()
        with serving(layout, commands, host, self.session.clock, self.folder, commands.api_key(config)) as server:
            prober = ready_prober(setup, server, commands.model_on(host, tree), reference, since)
            if not (probed := probe(prober, self.state.spec.quality.tokens, reference)).answers:
                server.check_after_errors()
            client = rounds.ServerClient(setup, self.state, server, probed.prober.endpoint)
            if reads and doubted:
                setup.builder.check_own_build(reads)
            if profiling:
                client.profile(self.launch.seed, self.folder / "trace")
            else:
                readback = self._read_back(client, probed)
                counts = client.counts()
                requests, scored = self._play_rounds(client, jit)
                self._check_traffic(counts, client.counts())
                readbacks = [readback.model_copy(update={"scored": scored, "seed": self.launch.seed})]
                if not reference and probed.answers and not self.launch.main_round.metrics.errors:
                    readbacks = self._answer_again(probed.prober, readbacks[0])
                if reads and unproved:
                    self._prove_patch(reads, server.command_lines())
                if evaluated := self._needs_evaluation():
                    self._note(eval_score=client.evaluate())
            if not server.workers[0].front.detached_log:
                self._note(log_size=server.workers[0].log_size())
        if not profiling:
            self._check_tables(config)
        self._note(cause=None)
        return [] if profiling else [*readbacks, requests, *self._gate(readbacks, requests, evaluated)]

    def _take_prepared(self) -> Config:
        """From here on, the setup has the stack's own model and engine build."""
        ready = prepared(self.setup, self.state, self.launch.candidates, self.host)
        self.setup, keys = ready.setup, tuple(folder.name for folder in ready.artifacts)
        self._note(engine_version=ready.setup.commands.installed.version, build=ready.build)
        self._note(artifacts=keys, accuracy=ready.accuracy)
        return ready.config

    def _read_back(self, client: rounds.ServerClient, probed: Probed) -> Readback:
        server, scrub = client.server, self.session.secrets.scrub
        lines = server.command_lines()
        settings, effect, own_effects = client.read_back(self.launch.candidates)
        self._note(engine_version=settings.version or self.launch.engine_version, effect=effect)
        self._note(devices=client.devices(self.launch.candidates), own_effects=own_effects)
        if effect and effect.answer is Answer.NO:
            raise LaunchError(f"the change did not take effect: {effect.reason}")
        sealed = [[scrub(word) for word in Secrets().seal_words(line)] for line in lines]
        replies = {"answers": probed.answers, "loaded": probed.loaded, "style": client.endpoint.style}
        return Readback.model_validate(dict(name=self.launch.id, settings=settings, command_lines=sealed, **replies))

    def _check_traffic(self, before: list[Counts], after: list[Counts]) -> None:
        """An idle worker fails the candidate that brought the layout. For any other launch, it is a warning."""
        if not after:
            return
        self._note(traffic=(traffic := traffic_effect(before, after)))
        brought = self.config.layout != self.state.config(self.launch.kept).layout and bool(self.launch.added)
        if brought:
            self._note(effect=combined(list(filter(None, [self.launch.effect, traffic]))))
        if traffic.answer is Answer.NO:
            if brought and not self.launch.short:
                raise LaunchError(f"the layout did not take effect: {traffic.reason}")
            self._warn(traffic.reason)

    def _check_tables(self, config: Config) -> None:
        """An unused table fails the launch. One that is kept already only warns: a later change may displace it."""
        if not (tables := [each for each in self.state.stack(self.launch.candidates) if each.change.table]):
            return
        try:
            lookups = launch_lookups(self.folder, self.launch)
        except BadInput as error:
            raise LaunchError(f"its log cannot show that it used its table: {error}") from error
        for table in tables:
            effect = table_effect(table, config.env, lookups)
            if effect.answer is Answer.NO and table.name in self.state.kept:
                self._warn(effect.reason)
                continue
            self._note(effect=combined(list(filter(None, [self.launch.effect, effect]))))
            if effect.answer is Answer.NO:
                raise LaunchError(f"the change did not take effect: {effect.reason}")

    def _answer_again(self, prober: Prober, first: Readback) -> list[Readback]:
        """The first launch is asked everything twice, to learn how far it differs from itself."""
        second, replayed = (
            probe(prober, self.state.spec.quality.tokens, first),
            prober.replay(self.launch.seed, first.scored),
        )
        expected = first.scored | {key: reply for key, reply in replayed.items() if not reply.cut}
        twice = {key: reply for key, reply in first.scored.items() if expected[key] is not reply}
        later = {"name": again(first.name), "answers": second.answers, "loaded": second.loaded, "scored": twice}
        return [first.model_copy(update={"scored": expected}), first.model_copy(update=later)]

    def _play_rounds(self, client: rounds.ServerClient, jit: JitHome) -> tuple[Requests, ServerReplies]:
        """Plays each round that the objective asks for, each on prompts of its own. The replies are the first's."""
        replies: ServerReplies = {}
        objective, spec, requests = OBJECTIVES[self.state.spec.goal], self.state.spec, []
        if self.launch.loads:
            objective = SweepObjective(objective.metric, loads=self.launch.loads)
        names = short_names(spec.workload, self.launch.seed) if type(objective) is SingleRound else []
        while workload := objective.next_round(spec, self.launch, self.state.samples):
            done, limit = self.launch.rounds, min(workload.round_seconds, self.launch.round_seconds or math.inf)
            workload = shortened(workload, names) if self.launch.short else workload
            workload = workload.model_copy(update={"round_seconds": limit}) if names else workload
            if done and self.session.clock.out_of_time(within_s=2 * (done[-1].metrics.duration_s or 0)):
                break  # or the deadline would abort the launch, and cost it the rounds that it has
            self.quotes.add(workload, seed := self.launch.seed + (len(done) << 40))
            played, record = client.play(workload, seed, self.launch, jit)
            played = played.model_copy(update={"requests": tuple(map(self.quotes.withheld_in, played.requests))})
            self._check_pause(played)
            self._note(rounds=(*done, record))
            replies = replies if done or self.launch.loads else played.replies
            requests.append(played.requests)
            write_export(played.requests, self.folder / f"requests{f'-{len(done) + 1}' if done else ''}.jsonl")
            for warning in rounds.round_warnings(played, record):
                self._warn(warning)
        score, share = (
            objective.score(self.launch.rounds),
            device_share(objective, spec, self.launch, self.state.reference),
        )
        if names and score:
            early = short_metrics(requests[-1], names, spec.workload.concurrency)
            short_score = getattr(early, objective.metric)
            score = short_score if self.launch.short else score
            self._note(short_score=short_score and short_score / share, short_seconds=early.duration_s)
        self._note(score=score and score / share)
        return Requests(name=self.launch.id, rounds=tuple(requests)), replies

    def _check_pause(self, played: PlayedRound) -> None:
        if played.paused_s > max(1, 0.02 * (played.metrics.duration_s or 0)):
            why = f"its host stood still for {played.paused_s:.1f} s of its round"
            if [each.cause for each in self.state.all(Launch).values()][-MOST_PAUSES:] != [Cause.PAUSE] * MOST_PAUSES:
                raise HostPaused(why)
            self._warn(why)

    def _prove_patch(self, reads: Watch, command_lines: list[list[str]]) -> None:
        proof = reads.proof(command_lines)
        if proof.ran is False:
            raise LaunchError(f"the patch did not take effect: {proof.detail}")
        self._note(proof=proof)
        if proof.ran is None:
            self._warn(f"could not tell whether it ran the patched copy: {proof.detail}")

    def _needs_evaluation(self) -> bool:
        """An evaluation is slow, so it runs on the baseline, and once on each stack that is about to be kept."""
        passed = {each.candidates for each in self.state.samples if each.eval_score is not None and not each.refusal}
        about_to_be_kept = self.launch.pair is not None and self.launch.candidates not in passed
        return bool(self.state.spec.quality.command) and (about_to_be_kept or not self.state.reference)

    def _gate(self, readbacks: list[Readback], requests: Requests, evaluated: bool) -> list[Entry]:
        measured = Measurement(self.launch, readbacks[0], requests)
        if self.state.reference:
            self.launch, *partner = judged(self.session, self.state, measured, evaluated=evaluated)
            return [*partner]
        if why := unfit_baseline(self.state.spec, measured):
            raise LaunchError(why)
        after = observe(self.setup.commands, self.config, self.setup.tree(self.state, ()), self.host).files
        outputs = tuple(name for name, content in self.conditions.files.items() if after.get(name) != content)
        self._note(build=self.conditions.model_copy(update={"outputs": outputs}).build)
        learnt = {"outputs": outputs, "served_version": self.launch.engine_version}
        return [self.conditions.model_copy(update=learnt)]

    def _note(self, **fields: object) -> None:
        self.launch = self.launch.model_copy(update=fields)

    def _warn(self, text: str) -> None:
        self._note(warnings=tuple(dict.fromkeys((*self.launch.warnings, text))))

    def _status(self, doing: str) -> str:
        state, left = self.state, self.session.clock.minutes_left()
        best = so_far(state.all(Launch).values(), state.all(Comparison).values(), state.get(Estimates))
        parts = [state.phase, doing, best]
        return " | ".join(parts + ([] if left is None else [f"{max(0, left):.1f} min left"]))
