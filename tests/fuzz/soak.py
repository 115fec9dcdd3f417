"""Runs cases in a child process, so that a hang, a crash or runaway memory is a finding and not the end."""

import faulthandler
import mmap
import os
import re
import resource
import shutil
import signal
import struct
import time
import traceback
from dataclasses import dataclass, field

from tests.fuzz.readers import is_accepted, write_case

MEMORY_BYTES = 4 << 30
"""Beyond what the process has when it starts."""


@dataclass
class Tally:
    cases: int = 0
    accepted: int = 0
    seconds: float = 0
    findings: set = field(default_factory=set)


def soak(name, seed, seconds, folder, patience=20):
    """Each distinct finding becomes a folder in `folder`. Times are in seconds of CPU, so a pause is not a hang."""
    tally, work = Tally(), folder / f".case-{os.getpid()}"
    trace, progress = work.with_suffix(".txt"), mmap.mmap(-1, 16)
    write_case(name, seed, 0, work)  # Loads the samples once, and not in every child.
    while tally.seconds < seconds:
        trace.write_text("")
        if not (child := os.fork()):
            try:
                _run_until_failure(name, seed, seconds - tally.seconds, patience, work, trace, progress)
            finally:
                os._exit(1)
        _, status, usage = os.wait4(child, 0)
        tally.seconds += usage.ru_utime + usage.ru_stime
        tally.cases, tally.accepted = struct.unpack("qq", progress)
        if status:
            kind = _kind(status, trace.read_text())
            tally.findings.add(kind)
            if not (kept := folder / f"{name}.{kind}").exists():
                write_case(name, seed, tally.cases - 1, kept / "case")
                shutil.copy(trace, kept / "traceback.txt")
    shutil.rmtree(work)
    trace.unlink(missing_ok=True)
    return tally


def cap_memory():
    with open("/proc/self/statm") as usage:
        cap = int(usage.read().split()[0]) * mmap.PAGESIZE + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))


def _run_until_failure(name, seed, seconds, patience, work, trace, progress):
    cap_memory()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    cases, accepted = struct.unpack("qq", progress)
    with trace.open("w", buffering=1) as file:
        faulthandler.enable(file, all_threads=False)
        faulthandler.register(signal.SIGPROF, file, all_threads=False, chain=True)
        try:
            while time.process_time() < seconds:
                progress[:] = struct.pack("qq", cases + 1, accepted)
                signal.setitimer(signal.ITIMER_PROF, patience)
                write_case(name, seed, cases, work)
                cases, accepted = cases + 1, accepted + is_accepted(name, work)
        except Exception as error:  # Whatever it is, it is the finding.
            frames = reversed(traceback.format_tb(error.__traceback__))
            file.write(f"{type(error).__name__}: {str(error)[:1000]}\n{''.join(frames)}")
        else:
            progress[:] = struct.pack("qq", cases, accepted)
            os._exit(0)


def _kind(status, trace):
    """How it ended, and the innermost function of ours."""
    how = trace.partition(":")[0]
    if os.WIFSIGNALED(status):
        how = "hang" if os.WTERMSIG(status) == signal.SIGPROF else signal.Signals(os.WTERMSIG(status)).name
    place = re.search(r'/tilewright/([\w/]+)\.py", line \d+,? in <?(\w+)', trace)
    return ".".join([how, *(part.replace("/", ".") for part in (place.groups() if place else ()))])
