"""The commands that write and check a spec."""

from pathlib import Path

from servetune.cli.output import say, say_json, say_table
from servetune.errors import BadInput
from servetune.launch.rig import Rig
from servetune.proposals import variants_to_try
from servetune.report.script import command_line
from servetune.secrets import Secrets
from servetune.spec.files import load_spec, sealed
from servetune.spec.template import commented_spec


def init(path: Path, engine: str, model: str, json: bool) -> None:
    text = commented_spec(engine, model, path.absolute().parent)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise BadInput(f"{path}: it exists already; name another file, or remove it") from None
    if json:
        say_json({"spec": path.absolute()})
    else:
        say(f"Wrote {path}. Edit it, then see the plan with: servetune run {path} --dry-run")


def plan(path: Path, json: bool) -> None:
    secrets = Secrets()
    spec = sealed(load_spec(path), secrets)
    rig = Rig(spec, path.absolute().parent, secrets)
    seen, rows = {rig.identity(()): "the baseline"}, []
    for candidate in variants_to_try(spec):
        twin = seen.setdefault(rig.identity((candidate,)), candidate.name)
        rows.append(
            {"name": candidate.name, "kind": candidate.kind, "same_as": None if twin == candidate.name else twin}
        )
    baseline = command_line(rig.deployment(()))
    if json:
        say_json({"name": spec.name, "objective": spec.goal, "baseline": baseline, "candidates": rows})
        return
    budget = [f"{limit:g} {unit}" for unit in ("minutes", "launches") if (limit := getattr(spec.budget, unit))]
    say(f"{spec.name}: raise {spec.goal} under the {spec.workload.kind} workload", "bold")
    say(f"Baseline: {baseline}")
    say(f"Budget: {' and '.join(budget) or 'no limit'}; a keep needs {spec.budget.keep_pct:g}%")
    plans = [
        (row["name"], row["kind"], f"skip: the same as {row['same_as']}" if row["same_as"] else "try") for row in rows
    ]
    say_table(("Candidate", "Kind", "Plan"), plans)
