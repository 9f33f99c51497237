"""The manual's examples. Every command must parse; those that need no hub, launcher or long run are run, shrunk."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import diffusionlm
from diffusionlm.cli.main import main, parse
from diffusionlm.evaluation import accuracy
from diffusionlm.model.config import PRESETS
from diffusionlm.tasks import registry
from diffusionlm.training.trainer import Trainer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK = ["README", "benchmarks", "data", "extending", "post-training", "sampling", "search", "tasks", "training"]
SLOW = re.compile(r"HuggingFaceTB|train/recipes|diffusionlm study")


def examples(page):
    """Each Python block, and each of our commands as its words."""
    for language, block in re.findall(r"```(console|python)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            yield block
        for line in block.replace("\\\n", "").splitlines() if language == "console" else ():
            line = re.sub(r"\$'(.*?)'", lambda found: shlex.quote(found[1].replace("\\n", "\n")), line)
            if line.startswith("diffusionlm "):
                yield shlex.split(line, comments=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_parse_and_links_lead_somewhere(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for example in examples(page):
        compile(example, page.name, "exec") if isinstance(example, str) else parse(example[1], example[2:])
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem in QUICK], ids=lambda page: page.stem)
def test_quick_examples_run(page, tmp_path, monkeypatch, text_file, preferences_file):
    begin, generate = Trainer.__init__, registry.generated_rows

    def shrunk(self, options):
        shutil.rmtree(options.out, ignore_errors=True)  # a page may show two ways to make one run
        rounds = {"round_prompts": 2, "max_new_tokens": 4} if options.objective in ("prm", "ppo", "revise") else {}
        begin(self, replace(options, steps=1, validation_size=2, **rounds))

    monkeypatch.setattr(Trainer, "__init__", shrunk)
    monkeypatch.setattr("diffusionlm.data.source.generated_rows", lambda n, d, split: generate(n, f"{d},rows=4", split))
    monkeypatch.setattr(accuracy, "_PLANNED_ON", 1)
    for name in ("tiny", "small"):
        monkeypatch.setitem(PRESETS, name, PRESETS["micro"])
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "sample", "sample")
    for source, name in (text_file, "stories.txt"), (text_file, "test.txt"), (preferences_file, "preferences.jsonl"):
        shutil.copy(source, name)
    Path("prompts.jsonl").write_text(json.dumps({"prompt": "The cat"}))
    for name in ("stories", "tuned"):
        diffusionlm.train(model="micro", data="stories.txt", out=f"runs/{name}")
    diffusionlm.train(model="micro", family="ar", data="arithmetic", out="runs/sums")

    names, quick = (
        {"diffusionlm": diffusionlm},
        [x for x in examples(page) if not SLOW.search(x if isinstance(x, str) else " ".join(x))],
    )
    for example in quick:
        exec(example, names) if isinstance(example, str) else main(example[1:])
    assert quick
