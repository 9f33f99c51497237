"""Figures: a benchmark's speeds, and text coloured by the pass that revealed it."""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, NullFormatter

from diffusionlm.errors import InputError
from diffusionlm.files import printable

Result = dict[str, Any]

QUALITY_LABELS = {
    "generative_perplexity": "generative perplexity (lower is better)",
    "accuracy": "accuracy",
    "quality": "quality",
}
_COLUMNS = 100


def check_image_path(path: str | Path) -> None:
    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"plot: {path} must end in an image format such as .png, .svg or .pdf")
    Path(path).parent.mkdir(parents=True, exist_ok=True)


def contender_label(result: Result) -> str:
    engine = "" if result["engine"] == "diffusionlm" else result["engine"]
    return ", ".join(filter(None, [result["family"], engine, result["setting"].replace(",", ", ")]))


def workload_label(prompt: int, new: int) -> str:
    return f"Prompts of {prompt} token{'s' * (prompt != 1)}, up to {new} new"


def settings_line(result: Result) -> str:
    return "{hardware}; torch {torch}; {dtype}; temperature {temperature:g}; median of {repeats}".format(**result)


def overtaking_batch(diffusion: Sequence[Result], autoregressive: Sequence[Result]) -> int | None:
    """The least batch size at which autoregression is faster, and stays so."""
    speeds = {r["batch_size"]: r["tokens_per_second"] for r in autoregressive}
    falling = sorted(diffusion, key=lambda r: -r["batch_size"])
    behind = list(itertools.takewhile(lambda r: r["tokens_per_second"] < speeds[r["batch_size"]], falling))
    return behind[-1]["batch_size"] if behind else None


def plot_benchmark(results: Sequence[Result], path: str | Path) -> None:
    """A row for each pair of lengths: speed against batch size, and against quality at the least batch size."""
    workloads: dict[tuple[int, int], dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in sorted(results, key=lambda r: r["batch_size"]):
        workloads[result["prompt_tokens"], result["new_tokens"]][contender_label(result)].append(result)
    quality = next((name for name in QUALITY_LABELS if name in results[0]), None)
    figure = Figure(figsize=(13 if quality else 8, 6 * len(workloads)), layout="constrained")
    figure.suptitle(settings_line(results[0]), fontsize=9, parse_math=False)
    grid = figure.subplots(len(workloads), 2 if quality else 1, squeeze=False)
    for axes, ((prompt, new), lines) in zip(grid, workloads.items(), strict=True):
        _speed_by_batch(axes[0], lines)
        axes[0].set_title(workload_label(prompt, new))
        if quality:
            _speed_by_quality(axes[1], lines, quality)
    figure.savefig(path, dpi=110)


def _speed_by_batch(axes: Axes, lines: dict[str, list[Result]]) -> None:
    ar = next(line for line in lines.values() if line[0]["family"] == "ar")
    for label, line in lines.items():
        speeds = {r["batch_size"]: r["tokens_per_second"] for r in line}
        diffusion = line[0]["family"] != "ar"
        if diffusion and (size := overtaking_batch(line, ar)):
            label += f" (ar is faster from batch {size})"
            axes.plot(size, speeds[size], "kx", markersize=11, zorder=3)
        axes.plot(list(speeds), list(speeds.values()), "o-" if diffusion else "s--", label=label)
    axes.set(xscale="log", xlabel="batch size", ylabel="tokens a second", ylim=(0, None))
    axes.set_xticks(list(speeds), [str(size) for size in speeds])
    axes.xaxis.set_minor_formatter(NullFormatter())
    for text in axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(0, -0.13)).get_texts():
        text.set_parse_math(False)


def _speed_by_quality(axes: Axes, lines: dict[str, list[Result]], quality: str) -> None:
    for colour, (result, *_) in enumerate(lines.values()):
        if quality in result:
            point = result["tokens_per_second"], result[quality]
            marker = "s" if result["family"] == "ar" else "o"
            note = "entropy {entropy:.2f}, repetition {repetition:.1%}".format(**result) if "entropy" in result else ""
            axes.errorbar(*point, yerr=result.get("stderr"), fmt=marker, color=f"C{colour}", label=note)
    axes.set(xlabel="tokens a second", ylabel=QUALITY_LABELS[quality], title=f"batch {result['batch_size']}")
    axes.margins(0.15)
    if "entropy" in result:
        axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(0, -0.13))


def plot_reveal_steps(samples: Sequence[tuple[str, Sequence[str], Sequence[int]]], path: str | Path) -> None:
    """Each sample is a prompt, the text of each token after it, and the pass that revealed that token."""
    runs: list[tuple[int, int, int, str, int | None]] = []  # line, column, width, text, step
    line = 0
    for prompt, pieces, steps in samples:
        column = 0
        for piece, step in [(prompt, None), *zip(pieces, steps, strict=True)]:
            for word in re.findall(rf"\n| ?[^\n ]{{1,{_COLUMNS // 2 - 1}}}| ", printable(piece).replace("\t", " ")):
                width = sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in word)
                if word == "\n" or column + width > _COLUMNS:
                    line, column = line + 1, 0
                if word != "\n":
                    runs.append((line, column, width, word, step))
                    column += width
        line += 2
    pale = ListedColormap(0.45 + 0.55 * colormaps["viridis"](range(256))[:, :3])
    last = max([1, *(step or 0 for *_, step in runs)])
    colours = ScalarMappable(Normalize(0, last), pale)
    height = 0.2 * line + 0.7
    figure = Figure(figsize=(_COLUMNS * 0.0835 + 0.4, height))  # 10-point monospace is 0.0835 inches wide
    margin = 0.2 / figure.get_figwidth()
    axes = figure.add_axes((margin, 0.6 / height, 1 - 2 * margin, 1 - 0.7 / height), xlim=(0, _COLUMNS), ylim=(line, 0))
    axes.set_axis_off()
    for y, x, width, text, step in runs:
        if step is not None:
            axes.add_patch(Rectangle((x, y), width, 0.92, color=pale(step / last), linewidth=0))
        axes.text(
            x,
            y + 0.72,
            text,
            family="monospace",
            size=10,
            color="0.45" if step is None else "0",
            parse_math=False,
        )
    bar = figure.add_axes((0.3, 0.5 / height, 0.4, 0.1 / height))
    figure.colorbar(colours, bar, orientation="horizontal", label="revealed in pass", ticks=MaxNLocator(integer=True))
    figure.savefig(path, dpi=110)
