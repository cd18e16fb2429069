"""Runs checks against two mounts, each in a process and a fresh directory of its own."""

import argparse
import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable
from pathlib import Path

Check = Callable[[Path, Path], None]


def run(function: Check, a: Path, b: Path, timeout: float) -> str | None:
    """Run one check in its own process group; return its output if it failed."""
    name = f"{function.__name__}-{uuid.uuid4().hex[:8]}"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        if (pid := os.fork()) == 0:
            try:
                os.setpgid(0, 0)
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                (a / name).mkdir()
                (b / name).mkdir(exist_ok=True)  # Even if B caches its listing.
                function(a / name, b / name)
                shutil.rmtree(a / name)
                os._exit(0)
            finally:  # Reached only by an exception.
                traceback.print_exc()
                os._exit(1)
        try:
            outcome, deadline = "timed out", time.monotonic() + timeout
            while time.monotonic() < deadline:
                done, status = os.waitpid(pid, os.WNOHANG)
                if done:
                    if status == 0:
                        return None
                    outcome = f"exit code {os.waitstatus_to_exitcode(status)}"
                    break
                time.sleep(0.02)
        finally:  # No wait: a process stuck in a hung mount may never exit.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        log.seek(0)
        return f"{log.read()[-3000:]}{outcome}; files kept in {a / name}"


def options(about: str, checks: dict[str, Check], timeout: float) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("dir_a", type=Path)
    parser.add_argument("dir_b", type=Path)
    parser.add_argument("--only", metavar="NAME,...", help=", ".join(checks))
    parser.add_argument("--timeout", type=float, default=timeout, help="seconds for each")
    args = parser.parse_args()
    args.names = args.only.split(",") if args.only else list(checks)
    if unknown := set(args.names) - set(checks):
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")
    if not __debug__:
        parser.error("assertions are disabled")
    return args


def run_all(checks: dict[str, Check], args: argparse.Namespace) -> int:
    failed = 0
    for name in args.names:
        began = time.monotonic()
        error = run(checks[name], args.dir_a.resolve(), args.dir_b.resolve(), args.timeout)
        seconds = time.monotonic() - began
        print(f"{'FAIL' if error else 'PASS'} {name} ({seconds:.1f} s)", flush=True)
        if error:
            failed += 1
            print(error, file=sys.stderr, flush=True)
    print(f"{len(args.names) - failed} passed, {failed} failed")
    return 1 if failed else 0
