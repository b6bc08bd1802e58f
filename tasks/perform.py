"""One task for each action. Each appends its result to the ledger before it returns."""

import logging
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from servetune.actions import asking, briefing, history, proposing
from servetune.actions.context import Setup
from servetune.actions.inputs import listed_patches
from servetune.actions.judging import weak_gate
from servetune.actions.preparing import prepared
from servetune.actions.tables import table_variants
from servetune.actions.upstream import upstream_patches
from servetune.candidates.patches import export_series
from servetune.candidates.quantization import unservable
from servetune.evidence.build import as_sentence
from servetune.ledger.records import Entry
from servetune.ledger.records.agents import Question
from servetune.ledger.records.candidates import CandidateVerdict, ListedPatches, Verdict
from servetune.ledger.records.readback import Readback
from servetune.ledger.records.session import Caveat, Conditions, Estimates
from servetune.report import wording
from servetune.serving.conditions import agreed, observe
from servetune.serving.layouts import deployed_layout
from servetune.session import actions
from servetune.session.proposals import propose_variants
from servetune.session.state import State
from servetune.tasks.measure import measure_all
from servetune.tasks.options import repeatable, unread

log = logging.getLogger(__name__)


def perform(setup: Setup, state: State, action: actions.Action) -> list[tuple[int, Entry]]:
    """Carries out an action, and returns all that has been appended since the state was made."""
    if step := _PLAIN.get(type(action)):
        step(setup, state, action)
    else:
        _TASKS[type(action)](unread(setup), unread(state), action)
    return setup.session.entries_after(state)


def decide(setup: Setup, state: State, action: actions.Decide) -> None:
    """This is one commit, and too small to be worth a task."""
    caveats = []
    for entry in action.entries:
        if isinstance(entry, CandidateVerdict) and entry.verdict is Verdict.REFUSED and (entry.gain_pct or 0) > 0:
            caveats.append(Caveat(text=f"{entry.key} looked faster and was refused: {entry.reason}"))
        if isinstance(entry, Estimates) and entry.noise_pct and not (state.get(Estimates) or Estimates()).noise_pct:
            log.info("%s", wording.noise(entry.noise_pct, entry.detectable_pct))
    setup.session.record(*action.entries, *caveats)


@repeatable
def check_conditions(setup: Setup, state: State, _: actions.CheckConditions) -> None:
    baseline, tree = state.config(()), setup.tree(state, ())
    observed = [(host, observe(setup.commands, baseline, tree, host)) for host in setup.session.hosts]
    setup.session.record(agreed(observed, state.get(Conditions) if state.reference else None, setup.commands.script))


@repeatable
def list_patches(setup: Setup, state: State, _: actions.ListPatches) -> None:
    listed = listed_patches(state.spec, setup.session.secrets) + upstream_patches(setup.session)
    setup.session.record(ListedPatches(patches=tuple(history.kept_patches_first(setup.session, listed))))


@repeatable
def list_variants(setup: Setup, state: State, _: actions.ListVariants) -> None:
    host, hardware = setup.session.hosts[0], state.all(Conditions)[""].hardware
    readback = state.reference and setup.session.ledger.get(Readback, state.reference.id)
    settings = readback.settings if readback else None
    variants = proposing.variants_to_try(setup.commands, state.config(()), host, hardware, settings)
    variants = [*table_variants(setup, state), *variants]
    if schemes := unservable(state.spec, hardware):
        setup.session.warn(f"Not tried, since {hardware.arch or 'this host'} cannot serve them: {', '.join(schemes)}.")
    for removal in proposing.removals_out_of_reach(setup.commands):
        setup.session.warn(removal)
    if state.reference and (gap := briefing.slow_build(setup, state, state.reference)):
        setup.session.warn(as_sentence(gap))
    if warning := weak_gate(setup.session, state):
        setup.session.warn(warning)
    setup.session.record(*propose_variants(state, variants).entries)


@repeatable
def check_patch(setup: Setup, state: State, action: actions.CheckPatch) -> None:
    setup.session.record(*proposing.checked_patch(setup, state, action.name))


@repeatable
def gather_evidence(setup: Setup, state: State, action: actions.GatherEvidence) -> None:
    evidence = briefing.evidence_of(setup, state, action.name)
    if state.phase == "kernel_agent":
        briefing.write_manual_handoff(setup, state, evidence)
    setup.session.record(evidence)


@repeatable
def ask_for_repair(setup: Setup, state: State, action: actions.AskForRepair) -> None:
    setup.session.record(asking.ask_for_repair(setup, state, action))


@repeatable
def ask_specialist(setup: Setup, state: State, name: str) -> None:
    """It may end after its session has, so it must not say that the session is running."""
    setup.session.ledger.append(asking.ask_specialist(setup, state, name))


def ask_specialists(setup: Setup, state: State, action: actions.AskSpecialists) -> None:
    setup.session.record(*(Question(name=name) for name in action.names))
    for name in action.names:
        asked = ask_specialist.with_options(task_run_name=name)
        setup.answers[name] = setup.background.submit(copy_context().run, asked, unread(setup), unread(state), name)


def await_specialist(setup: Setup, _: State, action: actions.AwaitSpecialist) -> None:
    setup.answers[action.name].result()
    setup.session.record()


@repeatable
def ask_kernel_agent(setup: Setup, state: State, action: actions.AskKernelAgent) -> None:
    setup.session.record(asking.ask_kernel_agent(setup, state, action))


@repeatable
def conclude(setup: Setup, state: State, action: actions.Conclude) -> None:
    session, names = setup.session, [member.name for member in action.headline.stack]
    ready, tree = prepared(setup, state, names, host := session.hosts[0]), setup.tree(state, names)
    for folder in ready.artifacts:  # for `export`
        host.pull(folder)
    entries: list[Entry] = [deployed_layout(ready.setup.commands, ready.config, tree, host, session.folder / "deploy")]
    if setup.sources and (patches := state.patches(ready.config)):
        entries.append(export_series(setup.sources, patches, session.folder / "patches"))
    session.record(*action.overturned, *entries, action.headline)


_TASKS: dict[type, Callable[[Setup, State, Any], None]] = {
    actions.CheckConditions: check_conditions,
    actions.ListPatches: list_patches,
    actions.ListVariants: list_variants,
    actions.CheckPatch: check_patch,
    actions.GatherEvidence: gather_evidence,
    actions.AskForRepair: ask_for_repair,
    actions.AskKernelAgent: ask_kernel_agent,
    actions.Conclude: conclude,
}
_PLAIN: dict[type, Callable[[Setup, State, Any], None]] = {
    actions.Decide: decide,
    actions.Measure: measure_all,
    actions.AskSpecialists: ask_specialists,
    actions.AwaitSpecialist: await_specialist,
}
"""These start their own tasks, or need none."""
