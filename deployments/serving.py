"""`servetune serve`: a deployment for each spec, and the runner that starts their sessions."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from prefect import get_client
from prefect.client.schemas.objects import StateType
from prefect.deployments.runner import RunnerDeployment
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from servetune.blocks.agents import AgentCredentials
from servetune.blocks.hosts import HOST_BLOCKS
from servetune.flows.session import session
from servetune.hosts import open_host
from servetune.ledger.entries import PHASES
from servetune.spec.hosts import HostSpec
from servetune.spec.model import Spec
from servetune.tasks.lanes import lane_name, register_lane
from servetune.workspace import Workspace, slug

POLL_S = 3
SILENCE_S = 100
"""Three missed heartbeats."""
_CRASH_SILENT_RUNS = "servetune: crash silent sessions"


def serve_specs(specs: Mapping[Path, Spec], workspace: Workspace, announce: Callable[[dict[str, str]], None]) -> None:
    """Runs until it is interrupted. `announce` is given each deployment's id, by name."""
    for block in (*HOST_BLOCKS, AgentCredentials):
        block.register_type_and_schema()
    for host in (host for spec in specs.values() for host in spec.hosts or [HostSpec()] if not host.block):
        register_lane(lane_name(open_host(host, workspace=workspace.folder, env={}).name))
    _crash_silent_runs()
    runner = Runner("servetune", query_seconds=POLL_S)
    ids = {
        f"session/{slug(spec.name)}": str(runner.add_deployment(_deployment(spec, file, workspace)))
        for file, spec in specs.items()
    }
    announce(ids)
    with suppress(KeyboardInterrupt):
        asyncio.run(runner.start())


def _deployment(spec: Spec, file: Path, workspace: Workspace) -> RunnerDeployment:
    """It has no concurrency limit, whose lease would crash a run if the server restarted. Lanes queue sessions."""
    cron, timezone = spec.schedule.cron, spec.schedule.timezone
    return RunnerDeployment.from_flow(
        session,
        name=slug(spec.name),
        parameters={"spec": spec.model_dump(mode="json"), "spec_file": str(file), "workspace": str(workspace.folder)},
        schedules=[Cron(cron, timezone=timezone, slug="nightly")] if cron else [],
        description=f"Raises the {spec.goal} of {spec.server.engine}.",
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _crash_silent_runs() -> None:
    """The runner sees its own children die. This covers `servetune run`, and a runner that was killed too."""
    with get_client(sync_client=True) as client:
        if client.read_automations_by_name(_CRASH_SILENT_RUNS):
            return
        trigger = EventTrigger(
            after={"prefect.flow-run.heartbeat"},
            expect={"prefect.flow-run.*"},
            match={"prefect.resource.id": ["prefect.flow-run.*"]},
            match_related={"prefect.resource.role": "flow", "prefect.resource.name": ["session", *PHASES]},
            for_each={"prefect.resource.id"},
            posture=Posture.Proactive,
            threshold=1,
            within=timedelta(seconds=SILENCE_S),
        )
        crash = ChangeFlowRunState(state=StateType.CRASHED, message="Its process has gone silent.")
        client.create_automation(AutomationCore(name=_CRASH_SILENT_RUNS, trigger=trigger, actions=[crash]))
