"""Tables, and the denoising animation. Text from models and users is never read as markup or escape codes."""

import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.decoding.row import Completion
from diffusionlm.files import printable
from diffusionlm.language_model import LanguageModel, Prompt, Update

_FRAME_SECONDS = 0.04
_ROWS_SHOWN = 4
_BENCHMARK_COLUMNS = {
    "batch_size": ("batch", "{}"),
    "tokens_per_second": ("tokens/s", "{:,.0f}"),
    "first_token_seconds": ("first token", "{:.3f} s"),
    "tokens_per_pass": ("tokens/pass", "{:.1f}"),
    "peak_megabytes": ("peak MB", "{:,.0f}"),
    "accuracy": ("accuracy", "{:.1%}"),
    "generative_perplexity": ("gen. ppl", "{:.1f}"),
    "entropy": ("entropy", "{:.2f}"),
    "repetition": ("repetition", "{:.1%}"),
}
_STUDY_COLUMNS = {"arm": "{}", "seed": "{}", "score": "{:.3f}", "trajectories": "{:,}", "seconds": "{:.0f}"}
_SEARCH_COLUMNS = {"family": "{}", "arm": "{}", "budget": "{}", "accuracy": "{:.1%}", "flops": "{:.2g}"}


def for_stdout(text: str) -> str:
    """A pipe gets the text unchanged."""
    return printable(text) if sys.stdout.isatty() else text


def show_thoughts(completion: Completion) -> None:
    """On standard error, so that a pipe gets the answer alone."""
    if completion.thoughts:
        print("thoughts:", *map(repr, completion.thoughts), file=sys.stderr, flush=True)


def show_spending(spent: dict[str, int]) -> None:
    print("spent:", ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in spent.items()), file=sys.stderr)


def show_metrics(metrics: list[dict[str, Any]]) -> None:
    table = Table("task", "metric", "value", "standard error", "count", box=box.SIMPLE_HEAD)
    for m in metrics:
        stderr = "-" if m["stderr"] is None else f"{m['stderr']:.2g}"
        table.add_row(Text(m["task"]), Text(m["metric"]), f"{m['value']:.5g}", stderr, f"{m['count']:,}")
    Console().print(table)


def show_benchmark(results: list[dict[str, Any]]) -> None:
    from diffusionlm.evaluation.plots import contender_label, settings_line, workload_label

    console = Console()
    results = [r | {"peak_megabytes": r["peak_memory_bytes"] / 1e6} for r in results]
    columns = {key: column for key, column in _BENCHMARK_COLUMNS.items() if key in results[0]}
    for (prompt, new), rows in itertools.groupby(results, lambda r: (r["prompt_tokens"], r["new_tokens"])):
        table = Table(title=workload_label(prompt, new), box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
        table.add_column("model", min_width=17)
        for heading, _ in columns.values():
            table.add_column(heading.replace(" ", "\n").replace("/", "/\n"), justify="right", no_wrap=True)
        for r in rows:
            cells = [style.format(r[key]) if key in r else "-" for key, (_, style) in columns.items()]
            table.add_row(Text(contender_label(r), overflow="fold"), *cells)
        console.print(table)
    console.print(Text(settings_line(results[0])))


def show_study(records: list[dict[str, Any]]) -> None:
    columns = _SEARCH_COLUMNS if records and records[0]["study"] == "search" else _STUDY_COLUMNS
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for r in records:
        table.add_row(*(style.format(r[name]) if name in r else "-" for name, style in columns.items()))
    Console().print(table)


def animate(model: LanguageModel, prompts: Sequence[Prompt], options: SamplingOptions) -> Iterator[Completion]:
    """Decode while drawing the first unfinished rows on standard error, slowed to a speed that can be watched."""
    console = Console(stderr=True)
    active: dict[int, Update] = {}
    finished: dict[int, Completion] = {}
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        for update in model.updates(prompts, options):
            active[update.index] = update
            shown = sorted(active)[:_ROWS_SHOWN]
            if update.index == shown[0]:
                frames = [frame_of(model, prompts[i // options.num_samples], active[i]) for i in shown]
                live.update(Group(*frames), refresh=True)
                if console.is_terminal:
                    time.sleep(_FRAME_SECONDS)
                else:
                    console.print(frames[0])
            if update.completion:
                finished[update.index] = update.completion
                del active[update.index]
    return (finished[index] for index in sorted(finished))


def show_demo_problem(model: LanguageModel, prompt: str, options: SamplingOptions) -> None:
    """A line for each pass, so that it can still be read afterwards."""
    console = Console(stderr=True)
    console.print(Text(f"\nDenoising an unseen problem, a line for each pass:\n{prompt}"), soft_wrap=True)
    for update in model.updates(prompt, options):
        console.print(frame_of(model, "", update), soft_wrap=True)
    console.print()


def frame_of(model: LanguageModel, prompt: Prompt, update: Update) -> Text:
    frame = Text()
    frame.append(printable(model.prompt_text(prompt)), "dim")
    if update.completion:
        return frame.append(printable(update.text))
    canvas = list(update.canvas)
    while canvas and canvas[-1] in model.stop_ids:  # the fill after an answer
        canvas.pop()
    for masked, group in itertools.groupby(canvas, lambda token: token is None):
        tokens = [token or 0 for token in group]
        text = "\N{LIGHT SHADE}" * len(tokens) if masked else model.tokenizer.decode(tokens)
        frame.append(printable(text), "blue" if masked else "")
    return frame
