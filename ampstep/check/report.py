"""Running all scenarios and timings, and the table of what came of them."""

import logging
import math
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from torch.optim import AdamW

from ampstep import OptimizerStep, UnsupportedError, __version__
from ampstep.check import timing
from ampstep.check.scenarios import scenarios_for
from ampstep.check.trial import Mismatch, Setup
from ampstep.engines.base import ENGINE_VARIABLE
from ampstep.engines.choice import ENGINES
from ampstep.tensors.precision import Precision

_LEGEND = """* is what engine="auto" takes here. The figures are the speed of an update with a default AdamW, over
that of GradScaler + clip_grad_norm_ + fused AdamW; more is faster."""


@dataclass
class Row:
    engine: str
    mode: str
    failures: dict[str, str] = field(default_factory=dict)
    """What went wrong, by the name of the scenario."""
    speedup: dict[str, float] = field(default_factory=dict)
    """The speed over the baseline's, by set of parameters. A set is absent if the engine or the baseline failed."""


@dataclass
class Report:
    device: str
    device_name: str
    versions: dict[str, str]
    default_engine: str
    scenarios: list[str]
    sets: dict[str, dict[str, int]]
    left_out: dict[str, str] = field(default_factory=dict)
    """The engines, modes and timings that could not be run, each with the reason."""
    results: list[Row] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    """The engines that ran. `passed` speaks of these alone."""
    offload_seconds: float | None = None
    """What `timing.cost_of_offload` has found, on a GPU."""
    passed: bool = False


def run(device: torch.device, progress: Callable[[int, int, str], None]) -> Report:
    """Runs all scenarios and timings, and calls `progress(done, total, next_task)` before each task."""
    scenarios, sets = scenarios_for(device), timing.sets_for(device)
    parameter = nn.Parameter(torch.zeros(1, device=device))
    default = OptimizerStep(AdamW([parameter]))
    report = Report(
        device=str(device),
        device_name=_name_of(device),
        versions={"ampstep": __version__, "torch": str(torch.__version__), "python": platform.python_version()},
        default_engine=default.engine,
        scenarios=[each.__name__ for each in scenarios],
        sets={name: {"parameters": sum(map(math.prod, each)), "tensors": len(each)} for name, each in sets.items()},
    )
    modes = _modes(device, report.left_out)
    report.checked = _engines(device, report.left_out)
    rows = report.results = [Row(engine, mode) for engine in report.checked for mode in modes]
    total = len(rows) * (1 + len(sets))
    with _quiet_log():
        for done, row in enumerate(rows):
            progress(done, total, f"checking {row.engine}, {row.mode}")
            for scenario in scenarios:
                torch.manual_seed(0)
                with _noting_failure(row.failures, scenario.__name__):
                    scenario(Setup(device, row.engine, row.mode))
        for index, (name, shapes) in enumerate(sets.items(), 1):
            with _noting_failure(report.left_out, f"timing of the {name} set"):
                baseline = timing.Baseline(shapes, device)
                baseline.seconds()
                for done, row in enumerate(rows, index * len(rows)):
                    progress(done, total, f"timing {row.engine}, {row.mode}, {name} set")
                    if not row.failures:
                        with _noting_failure(row.failures, "timing", passes=torch.OutOfMemoryError):
                            row.speedup[name] = timing.speedup(Setup(device, row.engine, row.mode), baseline)
        if device.type == "cuda":
            with _noting_failure(report.left_out, "offload"):
                report.offload_seconds = timing.cost_of_offload(device)
        # The first choice of "auto" may fail a trial that runs only at the first update.
        with _noting_failure(report.left_out, "the trial of the default engine"):
            default(parameter.sum())
            report.default_engine = default.engine
    report.passed = not any(row.failures for row in rows) and os.environ.get(ENGINE_VARIABLE) not in report.left_out
    return report


@contextmanager
def _noting_failure(failures: dict[str, str], name: str, passes: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """Records an exception in `failures` instead of raising it, so that one engine's crash does not hide the rest."""
    try:
        yield
    except Exception as error:
        if isinstance(error, passes):
            raise
        kind = "" if isinstance(error, Mismatch) else f"{type(error).__name__}: "
        failures[name] = kind + " ".join(str(error).split())[:400]


@contextmanager
def _quiet_log() -> Iterator[None]:
    """Silences ampstep's warnings, since the scenarios cause skips on purpose."""
    logger = logging.getLogger("ampstep")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _engines(device: torch.device, left_out: dict[str, str]) -> list[str]:
    for engine in ENGINES:
        try:
            if engine == "triton" and device.type != "cuda":  # Triton's interpreter would take an hour.
                left_out[engine] = "it runs on a CUDA device"
            else:
                OptimizerStep(AdamW([nn.Parameter(torch.zeros(1, device=device))]), engine=engine)
        except UnsupportedError as error:
            left_out[engine] = str(error).partition("cannot serve: ")[2].removesuffix(". Use engine='auto'.")
    return [engine for engine in ENGINES if engine != "auto" and engine not in left_out]


def _modes(device: torch.device, left_out: dict[str, str]) -> list[str]:
    modes = [mode for mode in Precision if mode is not Precision.APEX]
    if device.type == "cuda" and not torch.cuda.is_bf16_supported():
        left_out["bf16"] = "this GPU does not have it"
        modes = [mode for mode in modes if mode.compute_dtype is not torch.bfloat16]
    return [mode.value for mode in modes]


def _name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.processor() or platform.machine()
    return f"{name}, {torch.get_num_threads()} threads" if device.type == "cpu" else f"{device.type} on {name}"


def table(report: Report) -> str:
    titles = {
        name: f"{size['parameters'] / 1e6:.1f}M in {size['tensors']} tensors" for name, size in report.sets.items()
    }
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    lines = [f"{report.device_name} ({report.device}); {versions}", ""]
    lines.append("  ".join([f"{'engine':<12}", f"{'mode':<11}", "result", *titles.values()]))
    for row in report.results:
        cells = [
            (f"{row.speedup[name]:.2f}x" if name in row.speedup else "-").rjust(len(titles[name])) for name in titles
        ]
        engine = row.engine + "*" * (row.engine == report.default_engine)
        lines.append("  ".join([f"{engine:<12}", f"{row.mode:<11}", "WRONG " if row.failures else "right ", *cells]))
    lines += ["", _LEGEND]
    if (seconds := report.offload_seconds) is not None:
        lines.append(f'offload="all" with "24/8/8" adds {seconds:.2f} s to a window of 8, per billion parameters.')
    lines += [f"Left out: {name}: {why}." for name, why in report.left_out.items()]
    for row in report.results:
        lines += [
            f"WRONG: {row.engine}, {row.mode}, {name.replace('_', ' ')}: {why}" for name, why in row.failures.items()
        ]
    return "\n".join([*lines, _verdict(report)])


def _verdict(report: Report) -> str:
    if any(row.failures for row in report.results):
        return "Do not train with an engine that is WRONG here."
    verdict = f"These engines agree with float64: {', '.join(report.checked)}."
    if unchecked := [engine for engine in ENGINES if engine in report.left_out]:
        verdict += f" Not checked: {', '.join(unchecked)}."
    return verdict if report.passed else f"{verdict} The check has failed, since {ENGINE_VARIABLE} names one of those."
