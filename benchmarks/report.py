"""The kernel benchmark's results as tables and a picture.

python -m benchmarks.report output/kernels.json
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.cells import Cell
from jaxhmm.plot.style import STATE_COLOURS

Row = dict[str, Any]

# Shown for comparison, but no peer's fastest route.
SLOW_ROUTES = ("dynamax grad", "hmmlearn log")


def fastest_peer(row: Row) -> str:
    peers = {name: f["seconds"] for name, f in row["figures"].items() if name != "jaxhmm"}
    return min(peers, key=peers.__getitem__)


def ratio(row: Row, peer: str | None = None) -> float:
    return (
        row["figures"][peer or fastest_peer(row)]["seconds"] / row["figures"]["jaxhmm"]["seconds"]
    )


def line(row: Row) -> str:
    ours = row["figures"]["jaxhmm"]
    return (
        f"{Cell(**row['cell']).name:40}{row['job']:22}{1e3 * ours['seconds']:9.3f} ms "
        f"{ratio(row):5.2f}× {fastest_peer(row):10} compile {ours['compile_seconds']:.1f} s, "
        f"peak {ours['peak_mb']:.0f} MB"
    )


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines) + "\n"


def _by_cell(rows: list[Row], entries: list[str]) -> str:
    jobs, cells = list(dict.fromkeys(row["job"] for row in rows)), {}
    for row, entry in zip(rows, entries, strict=True):
        cells.setdefault(Cell(**row["cell"]).name, {})[row["job"]] = entry
    body = [[name, *(cell.get(job, "") for job in jobs)] for name, cell in cells.items()]
    return _table(["", *(f"`{job}`" for job in jobs)], body)


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.0f}" if seconds >= 0.01 else f"{1e3 * seconds:.2g}"


def tables(results: dict[str, Any]) -> str:
    rows = results["rows"]
    entries = [
        f"**{ratio(r):.1f}×** {_milliseconds(r['figures']['jaxhmm']['seconds'])}" for r in rows
    ]
    parts = [f"{results['versions']}, {results['cores']} cores\n", _by_cell(rows, entries)]
    for peer in SLOW_ROUTES:
        raced = [row for row in rows if peer in row["figures"]]
        parts += [f"Against {peer}\n", _by_cell(raced, [f"{ratio(r, peer):.1f}×" for r in raced])]
    compiling = results["compile_seconds"]
    parts += [
        _table(
            ["seconds to compile", *(f"`{job}`" for job in compiling)],
            [
                [how, *(f"{job[how]:.1f}" for job in compiling.values())]
                for how in ("direct", "under jit")
            ],
        ),
        _table(
            ["gradient", "peak MB"],
            [[k, f"{v:.0f}"] for k, v in results["gradient_peak_mb"].items()],
        ),
    ]
    return "\n".join(parts)


def picture(rows: list[Row]) -> Figure:
    rows = [
        row for row in rows if row["cell"]["group"] == "long" and row["cell"]["dtype"] == "float64"
    ]
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    ax = figure.subplots()
    jobs = ["model.log_likelihood", "model.gradient", "model.smooth", "model.viterbi"]
    for k, job in enumerate(jobs):
        own = [row for row in rows if row["job"] == job]
        places = [i + 0.2 * (k - 1.5) for i in range(len(own))]
        ax.bar(
            places,
            list(map(ratio, own)),
            0.18,
            color=STATE_COLOURS[k],
            label=job.removeprefix("model."),
        )
        ax.set_xticks(
            range(len(own)), [Cell(**row["cell"]).name.replace(", N", "\nN") for row in own]
        )
    ax.axhline(1, color="black", linewidth=0.8)
    ax.set_ylabel("times faster than the faster of\ndynamax and hmmlearn")
    ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def write(results: dict[str, Any], beside: Path) -> None:
    beside.with_suffix(".md").write_text(tables(results), encoding="utf-8")
    picture(results["rows"]).savefig(beside.with_suffix(".png"), dpi=110)
    print(f"Wrote {beside.with_suffix('.md')} and {beside.with_suffix('.png')}")


if __name__ == "__main__":
    path = Path(sys.argv[1])
    write(json.loads(path.read_text()), path)
