"""What agents and readers are told of a session: its context, and the evidence in its files."""

import re
import statistics
from pathlib import Path

from servetune.actions.context import Setup
from servetune.agents import Brief, Context, Tried, write_handoff
from servetune.engines import all_flags
from servetune.evidence import gather, render_markdown
from servetune.evidence.build import build_gap
from servetune.evidence.weights import matrix_shapes
from servetune.hosts.compute import compute
from servetune.ledger.records.candidates import CandidateVerdict, Names
from servetune.ledger.records.evidence import Evidence, Gap
from servetune.ledger.records.launches import Launch, Requests, Role
from servetune.ledger.records.readback import Readback
from servetune.ledger.records.session import Accelerator, Conditions, Estimates
from servetune.measure.quotes import Quotes
from servetune.session.forecast import provable_pct
from servetune.session.next_action import evidence_name, whole_scores
from servetune.session.state import State
from servetune.verdicts.objectives import OBJECTIVES

MOST_TRIED, MOST_LINES = 60, 4
_THREADS = re.compile("_NUM_THREADS$|_THREADS_BIND$|^OMP_P")


def context(setup: Setup, state: State) -> Context:
    spec, commands, tree = state.spec, setup.commands, setup.tree(state, state.kept)
    roots = (*(str(tree.pristine / root.name) for root in tree.roots), *spec.kernel.read_paths) if tree else ()
    return Context(
        engine=f"{commands.engine.name} {commands.installed.version or ''}".strip(),
        model=spec.server.model,
        hardware=state.all(Conditions)[""].hardware.model_dump_json(exclude_none=True),
        workload=spec.workload.model_dump_json(exclude={"trace", "dataset", "column"}),
        objective=spec.goal,
        args=state.config(state.kept).args,
        command_lines=_command_lines(setup, state),
        source_roots=roots,
        tried=tuple(map(tried, list(state.all(CandidateVerdict).values())[-MOST_TRIED:])),
    )


def tried(result: CandidateVerdict) -> Tried:
    return Tried(name=result.key, verdict=result.verdict, reason=result.reason, change=str(result.candidate.change))


def brief(setup: Setup, state: State, evidence: Evidence, target: int) -> Brief:
    """What the kernel agent is told about the target of this number."""
    chosen = evidence.targets[target - 1] if evidence.targets else None
    latest, unit = state.get(Evidence, evidence_name(state)), OBJECTIVES[state.spec.goal].unit
    stacks = {"the baseline": (), **({"what is kept so far": state.kept} if state.kept else {})}
    scores = {name: whole_scores(state, stack) for name, stack in stacks.items()}
    env, noise = state.config(state.kept).env, (state.get(Estimates) or Estimates()).noise_pct
    return Brief(
        context=context(setup, state),
        evidence=render_markdown(latest or evidence),
        target=chosen,
        compute=compute(setup.session.hosts[0]),
        threads={name: value for name, value in env.items() if _THREADS.search(name)},
        weights=matrix_shapes(setup.commands.model_on(setup.session.local, setup.tree(state, state.kept))),
        scores={name: f"{statistics.geometric_mean(own):.4g} {unit}" for name, own in scores.items() if own},
        detectable_pct=noise and provable_pct(state.budget.affordable, noise / 100),
    )


def crash_log(state: State, name: str) -> str:
    """The cause and the log of the last launch of this candidate that failed."""
    failed = [each for each in state.all(Launch).values() if name in each.candidates and each.failure]
    return "\n...\n".join(filter(None, (failed[-1].crash, failed[-1].log_tail))) if failed else ""


def write_manual_handoff(setup: Setup, state: State, evidence: Evidence) -> Path:
    """The hand-off for the first target, for a person or for an agent that the user runs."""
    folder, tree, kernel = setup.session.folder / "handoff", setup.tree(state, state.kept), state.spec.kernel
    return write_handoff(
        folder,
        brief(setup, state, evidence, 1),
        kernel,
        worktree=folder / "worktree",
        reference=tree.source if tree else folder / "reference",
        python=setup.commands.python,
        minutes=kernel.attempt_minutes,
    )


def evidence_of(setup: Setup, state: State, name: str, *, with_trace: bool = True) -> Evidence:
    """From the kept stack's latest launch, the session's JIT cache, and the trace of a profile if there is one."""
    session, engine = setup.session, setup.commands.engine
    last = (launches := _scored(state, state.kept) or _scored(state, ()))[-1]
    requests, cache = session.ledger.get(Requests, last.id), None
    if any(each.variable == "TRITON_CACHE_DIR" for each in engine.jit_caches):
        session.hosts[0].pull(cache := setup.builder.jit_folder(session.hosts[0]) / "TRITON_CACHE_DIR")
    profiles = [each for each in state.all(Launch).values() if each.role is Role.PROFILE and with_trace]
    profiles = [each for each in profiles if each.candidates == state.kept]
    if profiles and not profiles[-1].finished:
        session.warn(f"There is no trace: {profiles[-1].failure}")
    config, host = state.config(state.kept), session.hosts[0]
    flags = all_flags(engine, config.args, config.env, host, host.path(session.home))
    found = gather(
        trace=next((session.launch_folder(each.id) / "trace" for each in profiles if each.finished), None),
        jit_cache=cache if cache and cache.is_dir() and any(cache.iterdir()) else None,
        compiled_since=min(each.started_at for each in state.all(Launch).values()),
        requests=requests.rounds[last.rounds.index(last.main_round)] if requests else (),
        cache_hit_rate=last.main_round.metrics.cache_hit_rate,
        played=last.main_round,
        log=session.launch_folder(last.id) / "server.log",
        log_size=last.log_size,
        # The roofline holds both rates to one set of weights.
        model="" if config.model else setup.commands.model_on(session.local, setup.tree(state, state.kept)),
        hardware=state.all(Conditions)[""].hardware,
        devices=engine.devices_per_step(flags),
        baseline_rate=_decode_rate(_scored(state, ())),
        final_rate=_decode_rate(launches),
    )
    gaps = (*filter(None, [slow_build(setup, state, last)]), *found.gaps)
    return Quotes(state.spec.workload, last.seed).withheld_in(found.model_copy(update={"name": name, "gaps": gaps}))


def slow_build(setup: Setup, state: State, launch: Launch) -> Gap | None:
    """Only where the CPU does the work."""
    readback, hardware = setup.session.ledger.get(Readback, launch.id), state.all(Conditions)[""].hardware
    if not readback or readback.settings.instructions is None or hardware.accelerator is not Accelerator.CPU:
        return None
    return build_gap(readback.settings.instructions, compute(setup.session.hosts[0]).instructions)


def _command_lines(setup: Setup, state: State) -> list[list[str]]:
    """Those with flags, which leaves out an engine's helper processes."""
    launches = _scored(state, state.kept)
    readback = setup.session.ledger.get(Readback, launches[-1].id) if launches else None
    lines = readback.command_lines if readback else []
    return [line for line in lines if any(word.startswith("--") for word in line)][:MOST_LINES]


def _scored(state: State, stack: Names) -> list[Launch]:
    return [launch for launch in state.samples if launch.scored and launch.candidates == stack]


def _decode_rate(launches: list[Launch]) -> float | None:
    times = [launch.metrics.tpot_p50_ms for launch in launches if launch.metrics and launch.metrics.tpot_p50_ms]
    return 1000 / statistics.median(times) if times else None
