"""Lists the candidates that a session starts with, and checks each patch before it costs a launch."""

from servetune import agents
from servetune.actions.asking import scrubbed
from servetune.actions.briefing import context, tried
from servetune.actions.context import Setup
from servetune.actions.history import overlapping
from servetune.candidates.quantization import scheme_variants
from servetune.candidates.variants import Config
from servetune.engines import Facts, all_flags, levers, likeliest, read_model
from servetune.engines.layout_levers import AXIS, for_one_worker, layout_levers
from servetune.hosts import Host
from servetune.hosts.memory import device_memory_gib
from servetune.ledger.records import Entry
from servetune.ledger.records.agents import Review
from servetune.ledger.records.candidates import (
    Candidate,
    CandidateVerdict,
    Overlap,
    Patch,
    PatchCheck,
    PatchState,
    Verdict,
)
from servetune.ledger.records.readback import Settings
from servetune.ledger.records.session import Hardware
from servetune.measure import check_workload
from servetune.serving.commands import CommandBuilder
from servetune.serving.layouts import with_router
from servetune.session.state import State


def listed_variants(commands: CommandBuilder, hardware: Hardware | None = None) -> list[Candidate]:
    """Those that the spec names."""
    return [*commands.spec.explore.candidates(), *scheme_variants(commands.spec, commands.program, hardware)]


def removals_out_of_reach(commands: CommandBuilder) -> list[str]:
    """A warning for each variant that would take out a flag of the launch script's own."""
    dialect = commands.engine.dialect
    own = dialect.canonical(commands.in_force(Config()).args)
    return [
        f"{variant.name} cannot remove {name}, which the launch script sets. Override it, or move it to server.args."
        for variant in commands.spec.explore.candidates()
        for name in variant.change.remove_args
        if dialect.setting(name) in own
    ]


def variants_to_try(
    commands: CommandBuilder, baseline: Config, host: Host, hardware: Hardware, settings: Settings | None = None
) -> list[Candidate]:
    """The spec's own come first, so that a lever which repeats one is the duplicate. `settings` are the baseline's."""
    spec, candidates = commands.spec, listed_variants(commands, hardware)
    if spec.explore.levers == "none" or spec.server.engine == "custom":
        return candidates
    baseline = commands.in_force(baseline)
    args = baseline.of_worker("server", commands.engine.dialect).args
    facts = Facts(
        hardware=hardware,
        workload=spec.workload,
        installed=commands.installed,
        args=tuple(all_flags(commands.engine, args, baseline.env, host, host.path(commands.home))),
        env=baseline.env,
        resolved=settings.values if settings else {},
        scripted=bool(spec.server.script),
        model=read_model(host, spec.server.model, baseline.env),
        memory_gib=device_memory_gib(host) if hardware.device_count else None,
        prompt_tokens=check_workload(spec.workload).prompt_tokens if spec.workload.private else None,
    )
    layout = with_router(commands, baseline, host)
    layouts = layout_levers(commands.engine, facts, layout) if layout.router and not commands.in_container else []
    fitting = levers(commands.engine, for_one_worker(facts, layout))
    if spec.explore.levers != "all":
        layouts, fitting = likeliest(layouts), likeliest(fitting)
    # What the other levers are worth depends on how the devices are used.
    return candidates + layouts + sorted(fitting, key=lambda lever: lever.axis != AXIS)


def checked_patch(setup: Setup, state: State, name: str) -> list[Entry]:
    """What was found, and the patch's verdict if it is not worth a launch."""
    assert setup.sources
    patch, stack = state.all(Patch)[name], state.patches(state.config(state.kept))

    def turned_down(verdict: Verdict, reason: str) -> CandidateVerdict:
        return CandidateVerdict(candidate=state.candidates[name], verdict=verdict, reason=reason)

    if all(patch.identity != each.identity for each in stack):  # Or else it adds only flags to a patch that is kept.
        if (grounding := setup.sources.ground(patch, stack)).state is not PatchState.APPLIES:
            return [turned_down(Verdict.UNMEASURED, f"{grounding.state}: {grounding.detail}")]
        stack.append(patch)
    source, overlaps = setup.sources.tree(stack).digest, overlapping(setup.session, patch)
    for other in state.stack(each.name for each in state.all(PatchCheck).values() if each.source == source):
        if other.name in state.tried and str(other.change) == str(patch.change):
            return [turned_down(Verdict.SKIPPED, f"the same configuration as {other.name}")]
    closest = next((Overlap(patch=each.key, verdict=each.verdict, share=share) for share, each in overlaps), None)
    check = PatchCheck(name=name, source=source, overlap=closest)
    if objection := _objection(setup, state, patch, [each for _, each in overlaps]):
        return [check, turned_down(Verdict.SKIPPED, f"the critic advised against it: {objection}")]
    return [check]


def _objection(setup: Setup, state: State, patch: Patch, overlaps: list[CandidateVerdict]) -> str | None:
    """A critic that cannot tell stops nothing."""
    session, name = setup.session, f"critic-{patch.identity}"
    if not (setup.adviser and session.spec.agents.critic):
        return None
    if not (review := session.ledger.get(Review, name)):
        review = agents.critic(
            setup.adviser,
            patch.diff,
            [tried(each) for each in overlaps],
            context(setup, state),
            folder=session.folder / "agents" / name,
            timeout_s=session.clock.seconds_for(60 * session.spec.agents.call_minutes),
        )
        session.ledger.append(review := scrubbed(session, review, name))
    if review.approved is None:
        session.warn(f"{patch.name}: {review.reason}")
    return review.reason if review.approved is False else None
