"""Kills sessions with SIGKILL at 50 seeded moments across all phases, resumes them, and checks what must hold."""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from servetune.deployments.server import prefect_server
from servetune.workspace import Workspace
from support.campaign import kill_and_resume
from support.project import Project

KILLS = 50


def main():
    hits, broken, seed = Counter(), [], 0
    with tempfile.TemporaryDirectory() as top, prefect_server(Workspace(Path(top, "prefect"))):
        os.environ["SERVETUNE_LANE_DIR"] = f"{top}/lanes"
        while hits.total() < KILLS:
            (folder := Path(top, str(seed := seed + 1))).mkdir()
            with Project(folder) as project:
                hit, kept, faults = kill_and_resume(project, seed)
            hits.update(hit)
            broken += faults
            print(f"seed {seed}: {len(hit)} kills, kept {', '.join(kept)}; {'; '.join(faults) or 'all held'}")
    print(f"{hits.total()} kills ({', '.join(f'{n} in {phase}' for phase, n in hits.items())}): {len(broken)} faults")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main()
