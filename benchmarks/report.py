"""Turn a report of `tokenferry bench` into Markdown tables and a plot of its steps.

    tokenferry bench --tokens 1 8 16 32 64 128 4096 --json |
        python benchmarks/report.py performance.svg --peer FlashInfer flashinfer.jsonl

DeepEP's figures appear only beside a run of the job that they are for, on an H100.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]
# Microseconds by tokens per rank.
Times = dict[int, float]

OURS, FLOOR = "Tokenferry", "The bytes alone"
DEEP_EP_JOB = {"ranks": 8, "devices": 1, "sms": 16, "hidden": 7168, "experts": 256, "top_k": 8}
# Measured as docs/performance.md describes. DeepEP reads any tensor, so a figure stands beside both inputs.
DEEP_EP_STEPS = {
    "by_token": ("DeepEP V2", {1: 30.3, 8: 33.5, 128: 145.5, 4096: 4439.0}),
    "by_expert": ("DeepEP V1, low latency", {1: 33.1, 8: 40.0, 128: 257.0}),
}
DEEP_EP_CALLS = {
    ("by_token", "dispatch FP8"): {8: 13.0, 128: 48.6, 4096: 1546.0},
    ("by_token", "dispatch BF16"): {4096: 2846.0},
    ("by_token", "combine"): {8: 17.9, 128: 92.5, 4096: 2855.0},
    ("by_expert", "dispatch FP8"): {8: 13.5, 128: 56.4, 4096: 1778.0},
    ("by_expert", "dispatch BF16"): {4096: 3301.0},
    ("by_expert", "combine"): {8: 27.3, 128: 120.0, 4096: 3330.0},
}


class Kind(NamedTuple):
    """A kind of step."""

    layout: str
    input: str
    mode: str | None

    @classmethod
    def of(cls, row: Row) -> Kind:
        return cls(row["layout"], row["input"], row["mode"])

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.input, self.mode and self.mode.replace("_", " "))))


Steps = dict[Kind, dict[str, Times]]


def matches_deep_ep_job(report: Row) -> bool:
    return (
        all(report[key] == value for key, value in DEEP_EP_JOB.items())
        and (report["method"], len(report["node_sizes"])) == ("graphs", 1)
        and "H100" in report["device_name"]
        and all(workload["routing"].startswith("uniform") for workload in report["workloads"])
    )


def read_peer(name: str, file: str) -> list[Row]:
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    return [
        {
            "name": f"{name}, {row['peer']}",
            "kind": Kind.of(row),
            "tokens": row["tokens"],
            "us": float(row["us"]),
        }
        for row in rows
    ]


def collect_steps(report: Row, peers: list[Row]) -> Steps:
    """Return every library's times for each kind of step. A peer gets the lowest of its times."""
    rows = [row for row in report["results"] if row["op"] == "step"]
    steps: Steps = {}
    for kind in dict.fromkeys(map(Kind.of, rows)):
        own = [row for row in rows if Kind.of(row) == kind]
        series = steps[kind] = {OURS: {row["tokens"]: row["us"] for row in own}}
        for row in peers:
            # What a peer does from an ordinary tensor, it can do from its workspace too.
            if row["kind"] in (kind, kind._replace(input="ordinary")) and row["tokens"] in series[OURS]:
                times = series.setdefault(row["name"], {})
                times[row["tokens"]] = min(row["us"], times.get(row["tokens"], row["us"]))
        if kind.mode is None and matches_deep_ep_job(report):
            name, times = DEEP_EP_STEPS[kind.layout]
            series[name] = {tokens: us for tokens, us in times.items() if tokens in series[OURS]}
        series[FLOOR] = {row["tokens"]: row["floor_us"] for row in own}
    return steps


def show(us: float | None) -> str:
    return "" if us is None else f"{us:.1f}" if us < 200 else f"{us:.0f}"


def markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def format_steps(steps: Steps, layout: str, cache: str) -> str:
    """The fastest library's time is bold, where there are several."""
    counts = sorted({tokens for series in steps.values() for tokens in series[OURS]})
    rows = [[f"`{layout}` step", "Tokens per rank", *map(str, counts)]]
    for kind, series in steps.items():
        for name, times in series.items() if kind.layout == layout else ():
            cells = []
            for tokens in counts:
                rivals = [each[tokens] for who, each in series.items() if who != FLOOR and tokens in each]
                us = times.get(tokens)
                cell = (
                    f"**{show(us)}**" if name != FLOOR and len(rivals) > 1 and us == min(rivals) else show(us)
                )
                cells.append(f"{cell} ({cache})" if name == OURS and us < series[FLOOR][tokens] else cell)
            rows.append([str(kind) if name == OURS else "", name, *cells])
    return markdown(rows)


def format_calls(report: Row, calls: list[Row], cache: str) -> str:
    known = DEEP_EP_CALLS if matches_deep_ep_job(report) else {}
    rows = [["Tokens per rank", "Layout", "Operation", "µs", "Of the ceiling", "DeepEP V2", "PyTorch"]]
    for row in calls:
        operation = "combine" if row["op"] == "combine" else f"dispatch {row['dtype'].upper()}"
        deep_ep = None if row["mode"] else known.get((row["layout"], operation), {}).get(row["tokens"])
        name = ", ".join(filter(None, (operation, str(Kind.of(row)))))
        share = f"{row['ceiling_share']:.0%}" + (f" ({cache})" if row["ceiling_share"] > 1 else "")
        times = show(row["us"]), share, show(deep_ep), show(row["baseline_us"])
        rows.append([str(row["tokens"]), f"`{row['layout']}`", name, *times])
    return markdown(rows)


def format_tables(report: Row, steps: Steps) -> str:
    cache = "L2" if report["device"] == "cuda" else "cache"
    parts = [format_steps(steps, layout, cache) for layout in dict.fromkeys(kind.layout for kind in steps)]
    if calls := [row for row in report["results"] if row["op"] != "step"]:
        parts.append(format_calls(report, calls, cache))
    if any(f"({cache})" in part for part in parts):
        parts.append(f"({cache}): faster than the copy ceiling allows, so {cache} served part of the bytes.")
    return "\n\n".join(parts)


def save_plot(steps: Steps, title: str, path: str) -> None:
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    layouts = list(dict.fromkeys(kind.layout for kind in steps))
    columns = len(steps) // len(layouts)
    figure = Figure(figsize=(1 + 3 * columns, 1.2 + 3 * len(layouts)), layout="constrained")
    panels = figure.subplots(len(layouts), columns, sharex=True, sharey=True, squeeze=False)
    names = list(dict.fromkeys(name for series in steps.values() for name in series if name != FLOOR))
    lines = {}
    for panel, (kind, series) in zip(panels.flat, steps.items(), strict=True):
        for name, times in series.items():
            style = (
                {"color": "gray", "ls": ":"}
                if name == FLOOR
                else {"color": f"C{names.index(name)}", "marker": "."}
            )
            counts = sorted(times)
            (lines[name],) = panel.loglog(counts, [times[tokens] for tokens in counts], **style)
        panel.set(title=f"{kind.layout}: {kind}", xlabel="Tokens per rank", ylabel="µs per step")
        panel.yaxis.set_major_formatter(ticker.ScalarFormatter())
        panel.xaxis.set_major_formatter(ticker.ScalarFormatter())
        panel.grid(alpha=0.3)
        panel.label_outer()
    # At a few tokens the bytes take far less than any library.
    fastest = min(
        us for series in steps.values() for name in series.keys() - {FLOOR} for us in series[name].values()
    )
    panels[0, 0].set_ylim(bottom=fastest / 2)
    figure.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=len(lines))
    figure.suptitle(title)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("plot", nargs="?", help="a PNG, SVG or PDF file; needs matplotlib")
    parser.add_argument(
        "--peer",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "FILE"),
        help="another library's steps on the same job: a JSON object per line, with peer (its protocol), "
        "tokens, layout, input, mode and us",
    )
    options = parser.parse_args()
    try:
        peers = [row for name, file in options.peer for row in read_peer(name, file)]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"--peer needs a file of steps as JSON lines: {error!r}")
    try:
        report = json.load(sys.stdin)
        if report["api"] == "extras" or not report["verified"]:
            parser.error(
                f"expected a verified report of dispatch and combine; got {report['api']}, {report['errors']}"
            )
        steps = collect_steps(report, peers)
        tables = format_tables(report, steps)
    except (ValueError, KeyError, TypeError) as error:
        parser.error(f"the input is not a report of `tokenferry bench --json`: {error!r}")
    if options.plot and not steps:
        parser.error("the plot shows steps, and the report has none")
    title = "{ranks} ranks on {devices} x {device_name}; copy ceiling {ceiling_gbps:.0f} GB/s".format_map(
        report
    )
    print(f"{title}; times in µs\n\n{tables}")
    if options.plot:
        save_plot(steps, title, options.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())
