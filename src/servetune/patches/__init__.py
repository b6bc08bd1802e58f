"""Source patches: read, grounded, applied, built and exported. The user's source is only ever read."""

from servetune.patches.build import build, displaced, reinstall
from servetune.patches.grounding import check_patch
from servetune.patches.patch import Grounding, Patch, State, find_patches, overlap, patch_from_text, read_patch
from servetune.patches.proof import Proof, Watch, watch
from servetune.patches.series import Series, export_series
from servetune.patches.sources import Sources, Tree
from servetune.patches.worktree import Edits, Worktree, worktree

__all__ = [
    "Edits",
    "Grounding",
    "Patch",
    "Proof",
    "Series",
    "Sources",
    "State",
    "Tree",
    "Watch",
    "Worktree",
    "build",
    "check_patch",
    "displaced",
    "export_series",
    "find_patches",
    "overlap",
    "patch_from_text",
    "read_patch",
    "reinstall",
    "watch",
    "worktree",
]
