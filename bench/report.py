"""Turns the results of `pytest bench --benchmark-json FILE` into the tables and the chart of docs/performance.md."""

import argparse
import json
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

from bench.contenders import BASELINE
from bench.workloads import SETS

DOCS = Path(__file__).parent.parent / "docs"
TITLES = {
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
    # In the order of the last column, which has every row.
    rows = dict.fromkeys(key for key, other in [*(pair for pair in cells if pair[1] == list(titles)[-1]), *cells])
    return table(["", *titles.values()], [[label(key), *(cells.get((key, c), "–") for c in titles)] for key in rows])


def hardware(results):
    machine = results["machine_info"]
    torch = machine["torch"]
    where = torch["gpu"] or f"{machine['cpu'].get('brand_raw', machine['machine'])}, {torch['threads']} threads"
    return f"{where}; torch {torch['version']}, Python {machine['python_version']}, {machine['system']}"


def tables(results):
    def runs(test, **wanted):
        named = (run for run in results["benchmarks"] if run["name"].startswith(f"test_{test}["))
        return [run for run in named if wanted.items() <= run["params"].items()]

    def over_limit(run):
        return f"{run['stats']['median'] / run['extra_info']['rivals']['limit']:.2f}"

    def footprint(run):
        return "{resident:.1f} / {peak:.1f}".format(**run["extra_info"])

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

    fast = [run for run in runs("update_stage") if run["params"]["name"].startswith(("numba", "triton"))]
    engines = {run["params"]["engine"]: run["extra_info"]["engine"] for run in runs("training_step")}
    cold_and_warm = {"cold": "cold cache", "warm": "warm cache"}
    return {
        "hardware": f"Measured on: {hardware(results)}.",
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
        "memory": pivot(runs("memory"), "name", "micro_batches", footprint, {1: "no accumulation", 2: "accumulation"}),
    }


def chart(results):
    runs = [run for run in results["benchmarks"] if run["name"].startswith("test_update_stage[")]
    names = list(dict.fromkeys(run["params"]["name"] for run in runs))
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    for axes, parameters in zip(figure.subplots(1, len(SETS), sharey=True), SETS, strict=True):
        ratios = {run["params"]["name"]: speedup(run) for run in runs if run["params"]["parameters"] == parameters}
        colours = [
            {"numba": "C0", "triton": "C0", "torch-fused": "C9", "torch": "C5"}.get(name.split()[0], "C7")
            for name in ratios
        ]
        bars = axes.barh([names.index(name) for name in ratios], list(ratios.values()), color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6, zorder=0)
        axes.set_title(TITLES[parameters], fontsize=10)
        axes.margins(x=0.15, y=0.01)
    figure.axes[0].set_yticks(range(len(names)), [label(name).replace("*", "") for name in names])
    figure.axes[0].invert_yaxis()
    figure.suptitle(f"Speed of the update stage, relative to {BASELINE} (longer is faster)")
    figure.supxlabel(hardware(results), fontsize=8)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder that has performance.md")
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    if results["machine_info"]["torch"]["small"] and options.docs == DOCS:
        sys.exit("These results come from --small, whose times mean nothing. Run the benchmark without it.")
    page = (options.docs / "performance.md").read_text(encoding="utf-8")
    for name, text in tables(results).items():
        start, end = page.index(f"<!-- {name} -->"), page.index(f"<!-- /{name} -->")
        page = f"{page[:start]}<!-- {name} -->\n{text}\n{page[end:]}"
    (options.docs / "performance.md").write_text(page, encoding="utf-8")
    chart(results).savefig(options.docs / "performance.png", dpi=100)


if __name__ == "__main__":
    main()
