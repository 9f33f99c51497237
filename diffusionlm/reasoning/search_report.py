"""The search study's tables and figure."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure

from diffusionlm.files import atomic
from diffusionlm.reasoning.options import SEARCH_ARMS
from diffusionlm.reasoning.report import table
from diffusionlm.reasoning.trial import Record

_BASELINES = {
    "sample": ("one sample", "o"),
    "greedy": ("greedy", "s"),
    "large_sample": ("4x the size, one sample", "^"),
    "large_greedy": ("4x the size, greedy", "*"),
}


def write_search_report(records: Sequence[Record], data: str, steps: Mapping[str, int], out: Path) -> None:
    lines = [
        "# Search",
        "",
        f"Percentages of {records[0]['count']} unseen problems of `{data}`, with a standard error of at most "
        f"{100 * max(r['stderr'] or 0 for r in records):.1f}. In brackets, millions of FLOPs for a problem, the "
        "verifier's included. Coverage is the share of problems with any right sample.",
        "",
        "![Accuracy against compute](search.png)",
    ]
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    for axes, family in zip(figure.subplots(1, len(steps), sharey=True, sharex=True), steps, strict=True):
        own = sorted((r for r in records if r["family"] == family), key=lambda r: r["budget"])
        lines += ["", f"## {family}, after {steps[family]} updates", "", *_section(own)]
        for colour, arm in enumerate(SEARCH_ARMS):
            if points := [(r["flops"], r["accuracy"]) for r in own if r["arm"] == arm]:
                style = {"color": colormaps["tab20"](2 * colour % 20 + colour // 10), "marker": "."}
                axes.plot(*zip(*points, strict=True), ls="--" if arm == "optimal" else "-", label=arm, **style)
        for r in (r for r in own if r["arm"] in _BASELINES):
            label, marker = _BASELINES[r["arm"]]
            axes.plot(r["flops"], r["accuracy"], marker, color="black", label=label)
        axes.set(title=family, xscale="log", xlabel="FLOPs for a problem", ylim=(0, 1.02))
        axes.grid(alpha=0.2)
    figure.axes[0].set_ylabel("accuracy")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(out / "search.png", dpi=90)
    with atomic(out / "report.md") as scratch:
        scratch.write_text("\n".join(lines) + "\n")


def _section(records: Sequence[Record]) -> Iterator[str]:
    def cell(r: Record | None) -> str:
        return f"{100 * r['accuracy']:.1f}" + (f" ({r['flops'] / 1e6:.0f})" if "flops" in r else "") if r else ""

    def best(among: Sequence[Record]) -> str:
        r = max(among, key=lambda r: (r["accuracy"], -r["flops"]))
        return f"{r['arm']} with a budget of {r['budget']}, at {cell(r)}"

    found, budgets = {(r["arm"], r["budget"]): r for r in records}, sorted({r["budget"] for r in records})
    arms = [arm for arm in (*_BASELINES, *SEARCH_ARMS, "coverage") if any(r["arm"] == arm for r in records)]
    rows = [[_BASELINES.get(arm, [arm])[0], *(cell(found.get((arm, n))) for n in budgets)] for arm in arms]
    yield from table(["budget", *map(str, budgets)], rows)
    if searched := [r for r in records if r["arm"] in SEARCH_ARMS]:
        yield f"\nThe best is {best(searched)}, against {cell(found['sample', 1])} for one sample."
        large = found["large_greedy", 1]
        if affordable := [r for r in searched if r["flops"] <= large["flops"]]:
            yield f"Within the FLOPs of the large model, which scores {cell(large)}, the best is {best(affordable)}."
