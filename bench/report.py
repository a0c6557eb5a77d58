"""Turns the results of `pytest bench --benchmark-json FILE` into tables.

It rewrites those of docs/performance.md for which there are results, and prints the others.
"""

import argparse
import json
import re
import sys
from functools import partial
from pathlib import Path

from bench.contenders import BASELINE

DOCS = Path(__file__).parent.parent / "docs"
TITLES = {
    "huge": "709M, 146 tensors",
    "gpt2": "124M, 148 tensors",
    "large": "35.8M, 74 tensors",
    "many": "1.6M, 400 tensors",
    "tiny": "5k, 6 tensors",
}


def ms(seconds):
    return f"{1000 * seconds:.0f}" if seconds >= 0.1 else f"{1000 * seconds:#.3g}".rstrip(".")


def speedup(run):
    return run["extra_info"]["rivals"]["baseline"] / run["stats"]["median"]


def timed(run):
    return f"{speedup(run):.2f}× ({ms(run['stats']['median'])} ms)"


def label(name):
    return re.sub(r"^(numba|triton|torch-fused|torch) ", r"**ampstep** \1, ", name)


def table(header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def pivot(runs, row, column, cell, titles):
    cells = {(run["params"][row], run["params"][column]): cell(run) for run in runs}
    titles = {key: title for key, title in titles.items() if any(key == other for _, other in cells)}
    fullest = max(titles, key=lambda key: sum(key == other for _, other in cells), default=None)
    rows = dict.fromkeys(key for key, other in [*(pair for pair in cells if pair[1] == fullest), *cells])
    return table(["", *titles.values()], [[label(key), *(cells.get((key, c), "–") for c in titles)] for key in rows])


def hardware(results):
    machine = results["machine_info"]
    torch = machine["torch"]
    where = torch["gpu"] or f"{machine['cpu'].get('brand_raw', machine['machine'])}, {torch['threads']} threads"
    return f"{where}; torch {torch['version']}, Python {machine['python_version']}, {machine['system']}"


def runs_of(results, test, **wanted):
    named = (run for run in results["benchmarks"] if run["name"].startswith(f"test_{test}["))
    return [run for run in named if wanted.items() <= run["params"].items()]


def choice(results):
    """For each contender whose memory was measured: that, and its speed on the 35.8M set."""
    stage, window = (
        {run["params"]["name"]: f"{speedup(run):.2f}×" for run in runs_of(results, test, parameters="large", **more)}
        for test, more in (("update_stage", {}), ("window", {"micro_batches": 8}))
    )
    rows = []
    for run in runs_of(results, "memory"):
        name, peaks = run["params"]["name"], [f"{run['extra_info'][key]:.1f}" for key in ("peak", "peak_accumulating")]
        rows.append([label(name), *peaks, stage.get(name, "–"), window.get(name, "–")])
    return table(["", "peak bytes", "with accumulation", "update stage", "whole window of 8"], rows)


def other_optimizers(results):
    speeds = {run["params"]["kind"]: timed(run) for run in runs_of(results, "other_update_stage")}
    rows = []
    for run in runs_of(results, "other_memory"):
        kind, storage, peak = run["params"]["kind"], run["params"]["storage"], run["extra_info"]["peak_accumulating"]
        speed = speeds.get(kind, "–") if "/" in storage else "1×"
        rows.append([f"{kind}, {storage}", f"{peak:.1f}", speed])
    return table(["", "peak bytes, with accumulation", "update stage"], rows)


def short_runs(results):
    losses = {run["params"]["name"]: run["extra_info"]["loss"] for run in runs_of(results, "quality")}
    rows = [[label(name), f"{loss:.3f}", f"{loss / losses[BASELINE] - 1:+.2%}"] for name, loss in losses.items()]
    return table(["", "held-out loss", "over fp32's"], rows)


def tables(results):
    runs = partial(runs_of, results)

    def over_limit(run):
        return f"{run['stats']['median'] / run['extra_info']['rivals']['limit']:.2f}"

    def footprint(run):
        cells = "{resident:.1f} / {peak:.1f}", "{resident_accumulating:.1f} / {peak_accumulating:.1f}"
        return [label(run["params"]["name"]), *(cell.format(**run["extra_info"]) for cell in cells)]

    def backward_alone(run):
        rivals = run["extra_info"]["rivals"]
        return f"{rivals['baseline'] / rivals['backward']:.2f}×"

    def two_ranks(run):
        figures = run["extra_info"]
        ratio = f"{figures['seconds'] / figures['baseline']:.2f}"
        return [
            figures["engine"],
            run["params"]["micro_batches"],
            ms(figures["seconds"]),
            ms(figures["baseline"]),
            ratio,
        ]

    def over_the_step(run):
        return f"{run['stats']['median'] / run['extra_info']['rivals']['step']:.2f} ({ms(run['stats']['median'])} ms)"

    fast = [run for run in runs("update_stage") if "limit" in run["extra_info"]["rivals"]]
    floors = [run for run in runs("window") if "backward" in run["extra_info"]["rivals"]]
    engines = {run["params"]["engine"]: run["extra_info"]["engine"] for run in runs("training_step")}
    cold_and_warm = {"cold": "cold cache", "warm": "warm cache"}
    return {
        "hardware": f"Measured on: {hardware(results)}.",
        "choice": choice(results),
        "others": other_optimizers(results),
        "drop-in": pivot(runs("drop_in"), "mode", "parameters", over_the_step, TITLES),
        "short": short_runs(results),
        "floor": pivot(floors, "name", "parameters", backward_alone, TITLES),
        "update": pivot(runs("update_stage"), "name", "parameters", timed, TITLES),
        "limit": pivot(fast, "name", "parameters", over_limit, {key: TITLES[key] for key in ("gpt2", "large")}),
        "window1": pivot(runs("window", micro_batches=1), "name", "parameters", timed, TITLES),
        "window8": pivot(runs("window", micro_batches=8), "name", "parameters", timed, TITLES),
        "options": pivot(runs("option"), "option", "parameters", timed, TITLES),
        "training": pivot(runs("training_step"), "mode", "engine", timed, engines),
        "ranks": table(
            ["engine", "micro-batches", "ampstep, ms", "plain DDP, ms", "time over plain DDP's"],
            map(two_ranks, runs("two_ranks")),
        ),
        "first": pivot(
            runs("first_update"), "name", "cache", lambda run: f"{run['extra_info']['seconds']:.2f} s", cold_and_warm
        ),
        "memory": table(["", "no accumulation", "accumulation"], map(footprint, runs("memory"))),
    }


def rewrite(path, texts):
    """Replaces what stands between the page's marks of each name."""
    page = path.read_text(encoding="utf-8")
    for name, text in texts.items():
        start, end = page.index(f"<!-- {name} -->"), page.index(f"<!-- /{name} -->")
        page = f"{page[:start]}<!-- {name} -->\n{text}\n{page[end:]}"
    path.write_text(page, encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="a later file's benchmarks replace an earlier one's")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder that has performance.md")
    options = parser.parse_args()
    results, *later = (json.loads(path.read_text()) for path in options.results)
    results["benchmarks"] = list(
        {run["name"]: run for each in (results, *later) for run in each["benchmarks"]}.values()
    )
    if results["machine_info"]["torch"]["small"] and options.docs == DOCS:
        sys.exit("These results come from --small, whose times mean nothing. Run the benchmark without it.")
    page = options.docs / "performance.md"
    found = {name: text for name, text in tables(results).items() if name == "hardware" or text.count("\n") > 1}
    shown = {name: text for name, text in found.items() if f"<!-- {name} -->" in page.read_text(encoding="utf-8")}
    rewrite(page, shown)
    print("\n\n".join(f"{name}\n{text}" for name, text in found.items() if name not in shown))


if __name__ == "__main__":
    main()
