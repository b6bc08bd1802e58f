"""What the tests share."""

import os
import shutil
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]


def sample(name):
    """A real file from ../shared/samples, read in place."""
    path = REPOSITORY.parent / "shared" / "samples" / name
    if not path.exists():
        pytest.skip(f"../shared/samples/{name} is not on this machine")
    return path


def program(name):
    """The path of a program that a test needs. CI installs them all, so there a missing one fails."""
    found = shutil.which(
        name, path=os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent), "/usr/sbin", "/sbin"])
    )
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found
