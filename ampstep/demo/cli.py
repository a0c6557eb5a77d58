"""The command line of `python -m ampstep`: its arguments, progress and final table."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from ampstep import AmpStepError, Compact, History, __version__
from ampstep._validation import usable_device
from ampstep.demo.ranks import is_first_rank, joined, under_torchrun
from ampstep.demo.text import Text, read_text
from ampstep.demo.training import Report, train
from ampstep.engines.choice import ENGINES
from ampstep.hooks.history import new_figure, plot_histories
from ampstep.storage.compact import parse_compact

MODES = ["fp32", "fp16", "bf16", "fp16-master", "bf16-master"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m ampstep",
        description="Trains a small byte-level transformer once per precision mode. Under torchrun it uses DDP.",
    )
    add = parser.add_argument
    add("--precision", nargs="+", action="extend", choices=MODES, metavar="MODE", help=f"of {', '.join(MODES)} (all)")
    add("--updates", type=int, default=120, help="updates per mode (%(default)s)")
    add("--text", type=Path, metavar="FILE", help="any file; its first 64 MiB are read (Python's help topics)")
    add("--device", help="cpu, cuda, cuda:1 and so on (cuda if there is one)")
    add("--engine", choices=ENGINES, default="auto", help="(%(default)s)")
    add("--compact", type=_storage, metavar="M/S/G", help="bits of masters, state and gradients, as in 24/8/8 (fp32)")
    add(
        "--offload",
        nargs="?",
        const="all",
        choices=("state", "all"),
        help="what a GPU leaves in the host's memory (all)",
    )
    add("--seed", type=int, default=0, help="(%(default)s)")
    add("--json", action="store_true", help="print only a JSON list, with one object per mode")
    add("--plot", type=Path, metavar="FILE", help="draw every mode's curves into a .png, .svg or .pdf file")
    add("--fsdp", action="store_true", help="under torchrun, shard the model with FSDP2")
    add("--version", action="version", version=f"ampstep {__version__}")
    return parser


def _storage(bits: str) -> Compact:
    try:
        return parse_compact(bits)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        _run(options)
    except AmpStepError as error:
        _say(f"ampstep: {error}")
        return 1
    except KeyboardInterrupt:
        _say("\nampstep: interrupted.")
        return 130
    return 0


def _run(options: argparse.Namespace) -> None:
    _check(options)
    device, data = _device(options.device), read_text(options.text)
    text, reports = Text(data), []
    histories = {mode: History() for mode in options.precision or MODES}
    with joined(device, options.fsdp) as world:
        for mode, history in histories.items():
            progress = partial(_show_progress, mode, options.updates)
            reports.append(train(mode, text, world, options, history, progress))
    if not is_first_rank():
        return
    if options.json:
        print(json.dumps([asdict(report) for report in reports], indent=2))
    else:
        ranks = f", {world.size} ranks with {world.wrapper}" if world.wrapper else ""
        print(f"\nLoss in nats per byte, on {len(data):,} bytes of text ({world.device.type}{ranks})")
        print(_table(reports))
    if options.plot is not None:
        try:
            plot_histories(histories, options.plot)
        except OSError as error:
            raise AmpStepError(f"cannot write {options.plot}: {error.strerror}.") from None


def _check(options: argparse.Namespace) -> None:
    """Checks the options before training, so that a minute's work is not lost to a typing error."""
    if options.updates < 1:
        raise AmpStepError(f"--updates must be 1 or more, got {options.updates}.")
    if options.fsdp and not under_torchrun():
        raise AmpStepError("--fsdp needs several ranks: torchrun --nproc-per-node 2 -m ampstep --fsdp")
    if (plot := options.plot) is not None:
        try:
            formats = new_figure().canvas.get_supported_filetypes()
        except ImportError as error:
            raise AmpStepError(f"--plot: {error}") from None
        if plot.suffix.lstrip(".").lower() not in formats or not plot.parent.is_dir():
            raise AmpStepError(f"cannot write {plot}. Give --plot a .png, .svg or .pdf in a folder that exists.")


def _device(name: str | None) -> torch.device:
    try:
        return usable_device(name)
    except ValueError as error:
        raise AmpStepError(str(error)) from None


def _show_progress(mode: str, total: int, update: int, loss: float) -> None:
    line = f"{mode:<12} update {update:>{len(str(total))}}/{total}  loss {loss:.3f}"
    if sys.stderr.isatty():
        _say(f"\r{line}", end="\n" if update == total else "")
    elif update == total or update % max(1, total // 4) == 0:
        _say(line)


def _say(message: str, end: str = "\n") -> None:
    if is_first_rank():
        print(message, end=end, file=sys.stderr, flush=True)


def _table(reports: Sequence[Report]) -> str:
    lines = [
        "mode         engine       first loss  final loss  held-out loss  updates  skips  final scale  ms/update  bytes"
    ]
    lines += [
        f"{r.precision:<12} {r.engine:<12} {r.first_loss:10.3f}  {r.final_loss:10.3f}  {r.held_out_loss:13.3f}  "
        f"{r.updates:7}  {r.skips:5}  {r.final_scale:11.0f}  {r.ms_per_update:9.1f}  {r.bytes_per_parameter:5.1f}"
        for r in reports
    ]
    return "\n".join(lines)
