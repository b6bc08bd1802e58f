"""The command that checks a spec."""

import shlex
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from servetune.actions.history import Prospect, earlier_sessions, latest_of_its_name
from servetune.actions.inputs import check_inputs, listed_patches
from servetune.actions.planning import first_plans
from servetune.actions.proposing import listed_variants, removals_out_of_reach, variants_to_try
from servetune.agents import preflight
from servetune.candidates.variants import Identities
from servetune.cli.output import say, say_json, say_table
from servetune.cli.scripts import read_script, say_script, script_json
from servetune.common.secrets import Secrets
from servetune.common.text import folder_of
from servetune.hosts import LocalHost, hardware
from servetune.ledger.records.candidates import Kind
from servetune.ledger.records.launches import Launch, samples_of
from servetune.ledger.records.session import Conditions
from servetune.ledger.workspace import Workspace
from servetune.serving.commands import CommandBuilder, baseline_config
from servetune.session.forecast import forecast
from servetune.session.proposals import as_candidate, uniquely_named
from servetune.session.state import SessionInputs
from servetune.spec.files import load_spec, sealed


def plan(path: Path, folder: Path, json: bool) -> None:
    """Nothing is built or launched. Levers depend on the host, so they are listed only where that is this machine."""
    secrets = Secrets()
    spec = sealed(load_spec(path), secrets, folder_of(path))
    workload = check_inputs(spec)
    commands = CommandBuilder(spec, folder_of(path), secrets, script=read_script(spec, secrets))
    identities = Identities(config := baseline_config(spec), commands.engine.dialect)
    remote = any(host.ssh or host.slurm or host.image or host.block for host in spec.hosts)
    with closing(LocalHost()) as host:
        if not (spec.kernel.credentials or spec.agents.credentials):  # a block is read only from a Prefect server
            preflight(spec.kernel, spec.agents, host)
        variants = listed_variants(commands) if remote else variants_to_try(commands, config, host, hardware(host))
    prospect, patches = Prospect(Workspace(folder), spec, secrets), listed_patches(spec, secrets)
    last, hosts = latest_of_its_name(prospect), len(spec.hosts) or 1
    outlook = forecast(spec, samples_of(last.all(Launch).values() if last else ()), hosts)
    inputs = SessionInputs(
        spec, config, 0, hosts, earlier=earlier_sessions(prospect, last.get(Conditions) if last else None)
    )
    plans = first_plans(inputs, variants, patches, outlook.launch_minutes)
    candidates = uniquely_named([*variants, *map(as_candidate, patches)])
    seen, rows = {identities.of(): "the baseline"}, []
    for candidate in candidates:
        twin = seen.setdefault(identities.of(candidate), candidate.name)
        rows.append(
            {"name": candidate.name, "kind": candidate.kind, "same_as": None if twin == candidate.name else twin}
        )
    pulls = spec.patches.pull_requests(spec.server.engine)  # A plan fetches nothing.
    rows += [{"name": str(pull), "kind": Kind.PATCH, "same_as": None} for pull in pulls]
    listed = {row["name"] for row in rows}
    rows += [{"name": name, "kind": Kind.VARIANT, "same_as": None} for name in plans if name not in listed]
    for row in rows:
        row["plan"] = f"skip: the same as {row['same_as']}" if row["same_as"] else plans.get(str(row["name"]), "try")
    baseline = shlex.join([*([spec.server.script] if spec.server.script else commands.program), *config.args])
    warnings = [*workload.warnings, *removals_out_of_reach(commands)]
    if json:
        summary: dict[str, object] = {"name": spec.name, "objective": spec.goal, "baseline": baseline}
        summary |= {"candidates": rows, "warnings": warnings, "forecast": asdict(outlook)}
        say_json(summary | script_json(commands.script))
        return
    budget = [f"{limit:g} {unit}" for unit in ("minutes", "launches") if (limit := getattr(spec.budget, unit))]
    load = f"the {spec.workload.kind} workload, of {workload.requests} requests a round"
    say(f"{spec.name}: raise {spec.goal} under {load}", "bold")
    say(f"Baseline: {baseline}")
    say_script(commands.script)
    say(f"Budget: {' and '.join(budget) or 'no limit'}; a keep needs {spec.budget.keep_pct:g}%")
    say(outlook.sentence + (f" The plan assumes the model, hardware and build of {last.session}." if last else ""))
    for warning in warnings:
        say(f"warning: {warning}", "yellow")
    say_table(("Candidate", "Kind", "Plan"), [(row["name"], row["kind"], row["plan"]) for row in rows])
    if spec.explore.levers != "none" and spec.server.engine != "custom":
        say("The session chooses its levers on its host, by what the installed engine accepts.")
