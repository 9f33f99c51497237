"""A study folder's report: a section for each condition that has results."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from diffusionlm.files import atomic
from diffusionlm.reasoning import figures
from diffusionlm.reasoning.arms import ARMS
from diffusionlm.reasoning.figures import ByArm
from diffusionlm.reasoning.options import ESTIMATORS
from diffusionlm.reasoning.trial import Record
from diffusionlm.tasks.chain import LONGEST
from diffusionlm.tasks.driving import BLIND_LOSS

_STUDENT = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)  # t at 97.5%, by degrees of freedom
_ORDER = [*ARMS["chain"], *ESTIMATORS]
_LEGEND = f"""Scores are percentages of 2,000 test chains of {LONGEST} links, where chance is 20. Intervals are 95%, by
Student's t over seeds. "To 90%" is on validation chains; its median counts a seed that never got there as endless.
Trajectories, and their budget, are in thousands, and seconds are one core's. "Hard" makes each thought one symbol or,
for hidden and diffuseq, one of 16 cluster centres. "Swap" is how often the outcome follows another chain's thought that
is put in halfway, and how often it stays with its own."""


def write_report(records: Sequence[Record], out: Path) -> None:
    conditions = defaultdict[tuple[str, ...], ByArm](lambda: defaultdict(list))
    for r in sorted(records, key=lambda r: (_ORDER.index(r["arm"]), r["seed"])):
        labels = r["study"], r["attention"], r["scene"], "halting" * r["halting"]
        conditions[tuple(filter(None, labels))][r["arm"]].append(r)
    lines = ["# Study", "", _LEGEND]
    for parts in sorted(conditions, key=lambda parts: (parts[0], "open" in parts, len(parts), "cameras" in parts)):
        lines += ["", f"## {', '.join(parts).capitalize()}", "", *_section(parts, conditions[parts], out)]
    with atomic(out / "report.md") as scratch:
        scratch.write_text("\n".join(lines) + "\n", encoding="utf-8")


def interval(values: Sequence[float]) -> float | None:
    """Half the width of the mean's 95% interval."""
    freedom = len(values) - 1
    if not freedom:
        return None
    t = _STUDENT[freedom - 1] if freedom <= len(_STUDENT) else 1.96 + 2.7 / freedom
    return t * statistics.stdev(values) / math.sqrt(len(values))


def _section(parts: tuple[str, ...], arms: ByArm, out: Path) -> Iterator[str]:
    def figure(kind: str, draw: Callable[[ByArm, Path], None]) -> list[str]:
        draw(arms, out / (name := f"{'-'.join(parts)}-{kind}.png"))
        return ["", f"![{kind}]({name})"]

    if parts[0] == "gradients":
        yield "Means over seeds, relative to the exact gradient's length. Variance is that of a batch of 256.\n"
        means = [(arm, *point) for arm, runs in arms.items() for point in figures.mean_by_temperature(runs)]
        rows = [[arm, f"{t:g}", *(f"{x:.2f}" for x in measures)] for arm, t, *measures in means]
        yield from table(["estimator", "temperature", "bias", "variance", "cosine"], rows)
        yield from figure("estimators", figures.estimators)
        return
    headings = ["arm", "score", "each seed", "loss", "to 90%", "median", "seconds", "hard", "swap", "budget"]
    yield from table(headings, [_row(arm, runs) for arm, runs in arms.items()])
    if parts[0] == "driving":
        yield f"\nA policy that ignores the chain has a loss of at least {BLIND_LOSS}."
        yield from figure("paths", figures.paths)
    if "halting" in parts:
        yield "\nMean thoughts, by the chain's length:\n"
        rows = [
            [arm, str(r["seed"]), *(f"{n:.1f}" for n in r["thoughts_by_length"])] for arm in arms for r in arms[arm]
        ]
        yield from table(["arm", "seed", *map(str, range(1, LONGEST + 1))], rows)
    yield from figure("curves", figures.curves)


def _row(arm: str, runs: Sequence[Record]) -> list[str]:
    def percent(name: str) -> str:
        return f"{100 * statistics.fmean(r[name] for r in runs):.0f}"

    def median(name: str, unit: float) -> str:
        middle = statistics.median(r[name] or math.inf for r in runs)
        return f"{middle / unit:.0f}" if middle < math.inf else "-"

    scores = [100 * r["score"] for r in runs]
    half = interval(scores)
    return [
        arm,
        f"{statistics.fmean(scores):.1f}" + ("" if half is None else f" \N{PLUS-MINUS SIGN} {half:.1f}"),
        " ".join(f"{score:.0f}" for score in scores),
        f"{statistics.fmean(r['loss'] for r in runs):.2f}",
        " ".join(f"{n / 1000:.0f}" if (n := r["trajectories_to_goal"]) else "-" for r in runs),
        median("trajectories_to_goal", 1000),
        median("seconds_to_goal", 1),
        " ".join(f"{100 * r['hard_score']:.0f}" for r in runs if "hard_score" in r),
        f"{percent('swap_follows')}, {percent('swap_keeps')}",
        " ".join(dict.fromkeys(f"{r['budget'] / 1000:g}" for r in runs)),
    ]


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)]
