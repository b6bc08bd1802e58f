"""Watching processes from outside. Every host in the tests is this machine underneath."""

import time

import psutil

from servetune.hosts import Command

SLEEP = "import time; print('up', flush=True); time.sleep(300)"


def python(host, code, *args, **options):
    return Command([host.python, "-c", code, *args], **options)


def up(log, count=1):
    eventually(lambda: log.exists() and log.read_text().split().count("up") >= count)


def eventually(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def marked(mark):
    """The living processes that have this word among their arguments."""
    return [process for process in psutil.process_iter(["cmdline"]) if mark in (process.info["cmdline"] or ())]


def left(folder, program=""):
    """The processes of a program that have this folder as KILL_TEST."""
    everything = psutil.process_iter(["environ", "cmdline"])
    ours = [each for each in everything if (each.info["environ"] or {}).get("KILL_TEST") == str(folder)]
    return [each for each in ours if program in " ".join(each.info["cmdline"] or ())]
