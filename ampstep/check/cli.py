"""The command line of `python -m ampstep.check`: its arguments, progress and exit status."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict

from ampstep._validation import usable_device
from ampstep.check import report


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m ampstep.check",
        description="Checks every engine that can serve here against float64, in every precision mode, and times it "
        "against the hand-written recipe. The exit status is 1 if one is wrong, or if AMPSTEP_ENGINE names "
        "one that cannot serve.",
    )
    parser.add_argument("--device", help="cpu, cuda, cuda:1 and so on (cuda if there is one)")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")
    options = parser.parse_args(argv)
    try:
        device = usable_device(options.device)
    except ValueError as error:
        parser.error(str(error))
    try:
        outcome = report.run(device, _show_progress)
    except KeyboardInterrupt:
        print("\nampstep.check: interrupted.", file=sys.stderr)
        return 130
    if sys.stderr.isatty():
        print("\r\033[K", end="", file=sys.stderr, flush=True)
    print(json.dumps(asdict(outcome), indent=2) if options.json else report.table(outcome))
    return 0 if outcome.passed else 1


def _show_progress(done: int, total: int, task: str) -> None:
    line = f"[{done + 1:>{len(str(total))}}/{total}] {task}"
    print(f"\r\033[K{line}" if sys.stderr.isatty() else f"{line}\n", end="", file=sys.stderr, flush=True)
