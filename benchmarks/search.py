"""Gain found in one night: servetune's planner beside four peers, at equal time.

Launches are arithmetic and seeded, so no figure depends on the machine. docs/benchmarks.md has the method.
"""

import argparse
import hashlib
import itertools
import json
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from peers import PEERS, Trials  # noqa: E402
from worlds import NULL_WORLDS, WORLDS, our_world, table_world  # noqa: E402

from support.simulation import SERVER, SimulatedSession, kept  # noqa: E402

LAUNCH_MINUTES = 15
CACHE = HERE / ".peers"
IDENTITIES = {}
"""By world. Which candidates are rivals is the same in all its sessions, and slow to work out."""


@dataclass(frozen=True)
class Cell:
    world: str | Path
    launches: float
    start_share: float
    noise: float
    nights: int
    by_count: bool

    def problem(self, seed):
        return (table_world if isinstance(self.world, Path) else our_world)(self.world, self.noise, seed)


def planner(cell, seed):
    """For each night: the share of the best gain, whether a claim was false, and whether its interval was right."""
    problem, earlier, nights = cell.problem(seed), [], []
    budget = {"launches": round(cell.launches)} if cell.by_count else {"minutes": LAUNCH_MINUTES * cell.launches}
    options = {"spec": {"server": SERVER | {"args": problem.baseline_args}}, "start_share": cell.start_share, **budget}
    for night in range(cell.nights):
        session = SimulatedSession(problem.world, seed + 10**6 * night, LAUNCH_MINUTES, earlier=earlier[:], **options)
        session.state.identities = IDENTITIES.setdefault(cell.world, session.state.identities)
        headline = session.tune(problem.candidates)
        earlier.append(session.as_earlier(str(night)))
        gain, (low, high) = problem.gain(kept(headline)), headline.interval_pct or (0, 0)
        covered = low <= 100 * gain <= high if headline.stack and problem.best_gain else None
        nights.append((gain / (problem.best_gain or 1), bool(headline.stack) and gain <= 0, covered))
    return nights


def peer(method, cell, seed):
    problem = cell.problem(seed)
    names = PEERS[method](Trials(problem, seed, cell.launches * cell.nights, 1 if cell.by_count else cell.start_share))
    gain = problem.gain(names)
    return [(gain / (problem.best_gain or 1), bool(names) and gain <= 0, None)]


def _all_stacks(cell):
    """Of a table. Our own worlds list their crashes."""
    picks = itertools.product(*cell.problem(0).axes) if isinstance(cell.world, Path) else ()
    return ({each.name for each in pick if each} for pick in picks)


def cached_peer(method, cell, seeds, pool):
    world = cell.problem(0).world
    if not (world.crashes or any(map(world.fails, _all_stacks(cell)))):  # Only a crash costs less than a launch.
        cell = replace(cell, start_share=1)
    inputs = [HERE / "peers.py", HERE / "worlds.py", HERE.parent / "tests/support/simulation.py"]
    content = b"".join(path.read_bytes() for path in inputs + [cell.world] * isinstance(cell.world, Path))
    file = CACHE / f"{method}-{hashlib.sha256(content + repr((cell, seeds)).encode()).hexdigest()[:16]}.json"
    if not file.exists():
        CACHE.mkdir(exist_ok=True)
        file.write_text(json.dumps(list(pool.map(partial(peer, method, cell), seeds))))
    return json.loads(file.read_text())


def figures(cell, options, pool):
    found = {"share": {}, "share_error": {}, "false_claims": {}, "coverage": None}
    for method in options.methods:
        count = options.sessions if method in ("servetune", "random", "one_each") else options.peer_sessions
        seeds = range(options.first_seed, options.first_seed + min(count, options.sessions))
        ours = method == "servetune"
        runs = list(pool.map(partial(planner, cell), seeds)) if ours else cached_peer(method, cell, seeds, pool)
        shares, nights = [run[-1][0] for run in runs], [night for run in runs for night in run]
        found["share"][method] = statistics.fmean(shares)
        found["share_error"][method] = statistics.pstdev(shares) / len(shares) ** 0.5
        found["false_claims"][method] = statistics.fmean(false for _, false, _ in nights)
        if covered := [each for _, _, each in nights if each is not None]:
            found |= {"coverage": statistics.fmean(covered), "claims": len(covered)}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    flag, methods = parser.add_argument, ["servetune", *PEERS]
    flag("--table", type=Path, nargs="+", default=[], help="CSV files: a column for each axis, then score")
    flag("--worlds", nargs="+", choices=WORLDS + NULL_WORLDS, default=[], help="without these or a table, additive")
    flag("--launches", type=float, nargs="+", default=[14], help="the budget, as the time of so many whole launches")
    flag("--start-share", type=float, nargs="+", default=[0.5], help="of a whole launch, from 0 to 1")
    flag("--noise", type=float, nargs="+", default=[0.02], help="0.02, or 2 for the same in percent from 0.25 up")
    flag("--nights", type=int, default=1, help="sessions that share a workspace; the share is the last one's")
    flag("--by-count", action="store_true", help="the budget is a number of starts, and not a time")
    flag("--sessions", type=int, default=100)
    flag("--peer-sessions", "--tpe-sessions", type=int, default=30, help="for TPE and SMAC3, which are slow")
    flag("--first-seed", type=int, default=1000, help="the planner was tuned on lower ones")
    flag("--methods", nargs="+", choices=methods, default=methods)
    flag("--jobs", type=int, default=2)
    flag("--json", action="store_true", help="one document, on one line, for each cell")
    options = parser.parse_args()
    worlds, noises = (
        options.worlds + options.table or ["additive"],
        [x / 100 if x >= 0.25 else x for x in options.noise],
    )
    if not options.json:
        heads = "World", "Launches", "Start", "Noise", *options.methods, "False claims", "Coverage"
        print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    with ProcessPoolExecutor(options.jobs) as pool:
        for world, launches, share, noise in itertools.product(worlds, options.launches, options.start_share, noises):
            found = figures(Cell(world, launches, share, noise, options.nights, options.by_count), options, pool)
            row = [getattr(world, "stem", world), f"{launches:g}", f"{share:.0%}", f"{noise:.1%}"]
            row += [f"{found['share'][each]:.0%} ± {100 * found['share_error'][each]:.0f}" for each in options.methods]
            row += [", ".join(f"{each:.1%}" for each in found["false_claims"].values())]
            row += [f"{found['coverage']:.0%} of {found['claims']}" if found["coverage"] is not None else "-"]
            print(json.dumps(found) if options.json else f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
