"""A study's figures."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from diffusionlm.reasoning.trial import GOAL, Record
from diffusionlm.tasks.chain import LONGEST
from diffusionlm.tasks.driving import BAY_HEADINGS, BAY_RADIUS

ByArm = dict[str, list[Record]]
_KINDS = {
    "controls": ("none", "pause", "cot"),
    "trial and error": ("dpo", "grpo", "hybrid"),
    "one-hot, pathwise": ("straight_through", "reinmax", "masked", "block"),
    "continuous": ("hidden", "expected", "gumbel", "diffuseq"),
}
_COLOURS = colormaps["tab10"]


def curves(arms: ByArm, path: Path) -> None:
    """A line for every seed, with a column for each kind of arm."""
    kinds = {kind: shown for kind, names in _KINDS.items() if (shown := [name for name in names if name in arms])}
    figure = Figure(figsize=(1 + 3 * len(kinds), 5.5), layout="constrained")
    grid = figure.subplots(2, len(kinds), sharex="row", sharey=True, squeeze=False)
    for row, label in enumerate(["trajectories", "seconds on one core"]):
        for axes, (kind, names) in zip(grid[row], kinds.items(), strict=True):
            for colour, name in enumerate(names):
                lines = [axes.plot(*np.array(r["curve"]).T[[row, 2]], color=_COLOURS(colour), lw=1) for r in arms[name]]
                lines[0][0].set_label(name)
            axes.axhline(GOAL, color="grey", lw=0.6, ls=":")
            axes.set(xscale="log", xlabel=label, ylim=(-0.02, 1.02))
            if not row:
                axes.set_title(kind)
                axes.legend(frameon=False, fontsize="small")
        grid[row, 0].set_ylabel(f"validation score, {LONGEST} links")
    figure.savefig(path, dpi=80)


def paths(arms: ByArm, path: Path) -> None:
    """The first seed's test drives, each in the colour of its goal."""
    columns = min(4, len(arms))
    rows = math.ceil(len(arms) / columns)
    figure = Figure(figsize=(3 * columns, 3.1 * rows), layout="constrained")
    for index, (name, (run, *_)) in enumerate(arms.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for bay, heading in enumerate(BAY_HEADINGS.tolist()):
            axes.add_patch(Circle((math.cos(heading), math.sin(heading)), BAY_RADIUS, color=_COLOURS(bay), alpha=0.25))
        for points, goal in zip(run["paths"], run["goals"], strict=True):
            axes.plot(*np.array(points).T, color=_COLOURS(goal), lw=0.8, marker="o", ms=3, markevery=[-1])
        title = f"{name}: {run['score']:.0%} parked"
        axes.set(title=title, aspect="equal", xlim=(-1.4, 1.4), ylim=(-1.4, 1.4), xticks=[], yticks=[])
    figure.savefig(path, dpi=80)


def mean_by_temperature(runs: Sequence[Record]) -> np.ndarray:
    """[temperatures, 4]: the temperature, and the mean bias, variance and cosine."""
    names = "temperature", "bias", "variance", "cosine"
    return np.mean([[[point[name] for name in names] for point in r["temperatures"]] for r in runs], 0)


def estimators(arms: ByArm, path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    labels = "bias / length of the exact gradient", "variance / its squared length", "cosine of the mean with it"
    for column, (axes, label) in enumerate(zip(figure.subplots(1, 3), labels, strict=True), 1):
        for colour, (name, runs) in enumerate(arms.items()):
            points = mean_by_temperature(runs)
            if len(points) == 1:  # it has no temperature
                axes.axhline(points[0, column], color=_COLOURS(colour), ls="--", label=name)
            else:
                axes.plot(points[:, 0], points[:, column], color=_COLOURS(colour), marker="o", ms=3, label=name)
        axes.set_xscale("log", base=2)
        if column < 3:
            axes.set_yscale("symlog", linthresh=0.1)
            axes.set_ylim(bottom=0)
        axes.set(xlabel="temperature", title=label)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=80)
