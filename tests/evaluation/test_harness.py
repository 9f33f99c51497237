import csv
import json
from pathlib import Path

import datasets
import lm_eval
import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._yaml_loader import load_yaml

import diffusionlm
from diffusionlm import InputError
from diffusionlm.cli.main import main
from diffusionlm.data.published import published_rows
from diffusionlm.evaluation.harness import HarnessModel
from diffusionlm.model.export import to_transformers
from diffusionlm.tasks.programs import Sandbox, human_eval

QUESTIONS = [[f"Where is the {a},\nthen?", "barn", "NA", "007", f"the {a}", "ABCD"[i]] for i, a in enumerate("wxyz")]


def requests(*arguments):
    return [Instance("loglikelihood", {}, pair, i) for i, pair in enumerate(arguments)]


@pytest.fixture
def twins(make_model):
    model = make_model("ar")
    theirs = HFLM(to_transformers(model.transformer), tokenizer=model.tokenizer.hf, max_length=64)
    return HarnessModel(model, truncate=True), theirs


def test_likelihoods_are_the_harnesss_own(twins, sentences):
    starts = [s[:7] for s in sentences[:12]] + ["The", "1"]
    greedy = [
        (s, c.text or " a") for s, c in zip(starts, twins[0].model.generate(starts, max_new_tokens=2), strict=True)
    ]
    pairs = [("", "The cat"), ("The cat ", "sat"), ("The c", "at sat in"), (" ".join(sentences[:20]), " The owl")]
    pairs = [
        pair for pair in (*pairs, *greedy) if not pair[0] or twins[1]._encode_pair(*pair)[1]
    ]  # theirs needs a token
    ours, theirs = (m.loglikelihood(requests(*pairs)) for m in twins)
    assert [x for x, _ in ours] == pytest.approx([x for x, _ in theirs], abs=1e-4)
    assert [x for _, x in ours] == [x for _, x in theirs] and any(x for _, x in ours)
    ours, theirs = (m.loglikelihood_rolling(requests((" ".join(sentences),), ("The",))) for m in twins)
    assert ours == pytest.approx(theirs, rel=1e-5)
    with pytest.raises(InputError, match="more than the model's context"):
        HarnessModel(twins[0].model).loglikelihood(requests(*pairs))


def test_generations_are_the_harnesss_own(twins, sentences):
    asked = [(s, {"until": ["t", "\n"][: i % 3], "max_gen_toks": 6 + i % 2}) for i, s in enumerate(sentences[:9])]
    ours, theirs = (m.generate_until(requests(*asked)) for m in twins)
    assert ours == theirs and len(set(ours)) > 3
    repeats = requests(*[("The", {"do_sample": True, "temperature": 2.0, "max_gen_toks": 4})] * 3)
    assert len(set(twins[0].generate_until(repeats))) == 3


def test_humaneval_is_posed_as_in_the_harness():
    theirs = load_yaml(Path(lm_eval.__file__).parent / "tasks/humaneval/humaneval.yaml", resolve_func=False)
    task, settings = human_eval(Sandbox(10, 512)), theirs["generation_kwargs"]
    assert (list(task.stop), task.new_tokens) == (settings["until"], settings["max_gen_toks"])


@pytest.fixture
def mmlu(tmp_path):
    for split in ("dev", "test"):
        (tmp_path / "mmlu" / split).mkdir(parents=True)
        for subject in ("anatomy", "global_facts"):
            with (tmp_path / "mmlu" / split / f"{subject}_{split}.csv").open("w", newline="") as file:
                csv.writer(file).writerows(QUESTIONS[:2] if split == "dev" else QUESTIONS)
    return tmp_path / "mmlu"


@pytest.fixture
def roomy(make_model, tmp_path):
    def save(family):
        model = make_model(family, context=512)
        model.tokenizer.ensure_chat_template()
        model.save(tmp_path / family)
        return str(tmp_path / family)

    return save


@pytest.mark.parametrize("family", ["ar", "masked", "block"])
def test_mmlu_from_its_publishers_files(roomy, mmlu, tmp_path, capsys, family):
    model, out = roomy(family), tmp_path / "out"
    arguments = ["--task", "mmlu", "--data", str(mmlu), "--num_fewshot", "2", "--dtype", "float32", "--out", str(out)]
    main(["eval", model, *arguments, "--json"])
    lines = [*map(json.loads, capsys.readouterr().out.splitlines())]
    assert [(x["task"], x["count"]) for x in lines] == [("mmlu", 8), ("mmlu_anatomy", 4), ("mmlu_global_facts", 4)]
    rows = [*map(json.loads, (out / "rows.jsonl").read_text().splitlines())]
    assert lines[0]["value"] == sum(row["acc"] for row in rows) / 8

    shown = ["{}\nA. {}\nB. {}\nC. {}\nD. {}\nAnswer: {}".format(*q) for q in (*QUESTIONS[:2], QUESTIONS[0])]
    prompt = "\n\n".join(["The following are multiple choice questions (with answers) about anatomy.", *shown])[:-2]
    wanted = diffusionlm.load(model, dtype="float32").log_likelihood([prompt] * 4, [" A", " B", " C", " D"], draws=8)
    assert [x for x, _ in rows[0]["filtered_resps"]] == pytest.approx(wanted, abs=1e-3)


def test_mmlu_as_a_spreadsheet_saves_it(mmlu):
    clean, path = published_rows(mmlu, ["mmlu_anatomy"]), mmlu / "test" / "anatomy_test.csv"
    assert clean["mmlu_anatomy"]["test"][1] == {"question": QUESTIONS[1][0], "choices": QUESTIONS[1][1:5], "answer": 1}
    with path.open("w", newline="", encoding="utf-16") as file:
        csv.writer(file, delimiter=";").writerows([["Anatomy"], [], ["Question", *"ABCD", "Answer"], *QUESTIONS, []])
    assert published_rows(path, ["mmlu_anatomy"]) == clean
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([[*QUESTIONS[0][:5], "E"], *QUESTIONS])
    with pytest.raises(InputError, match="line 1: expected a question"):
        published_rows(path, ["mmlu_anatomy"])


@pytest.mark.parametrize("family", ["ar", "masked", "block"])
def test_agieval_from_its_publishers_files(roomy, tmp_path, family):
    (folder := tmp_path / "agieval").mkdir()
    choice = {"passage": None, "question": "Who?", "options": ["(A)cat", "(B)a dog"], "label": "B"}
    (folder / "sat-math.jsonl").write_text(json.dumps(choice))
    (folder / "math.jsonl").write_text(json.dumps({"passage": None, "question": "1+1?", "answer": "2"}))
    options = {"task": "agieval", "data": folder, "chat": True, "out": tmp_path / "out"}
    assert diffusionlm.evaluate(model=roomy(family), **options)[0].count == 2
    docs = [json.loads(line)["doc"] for line in (tmp_path / "out" / "rows.jsonl").read_text().splitlines()]
    query = "Q: Who? Answer Choices: (A)cat (B)a dog\nA: Among A through B, the answer is"
    assert docs == [
        {"query": "Q: 1+1?\nA: The answer is", "answer": "2"},
        {"query": query, "choices": choice["options"], "gold": [1]},
    ]


@pytest.fixture
def hub_rows(monkeypatch):
    def serve(rows):
        splits = dict.fromkeys(["train", "test"], datasets.Dataset.from_list(rows))
        monkeypatch.setattr(datasets, "load_dataset", lambda *args, **kwargs: splits)

    return serve


@pytest.mark.parametrize("family", ["ar", "masked", "block"])
def test_gpqa_on_the_hubs_rows(roomy, hub_rows, family):
    hub_rows([{"Question": "Who?", "Correct Answer": "a"} | {f"Incorrect Answer {n}": str(n) for n in (1, 2, 3)}] * 3)
    metrics = diffusionlm.evaluate(model=roomy(family), task="gpqa_diamond_zeroshot")
    assert [(m.metric, m.count) for m in metrics] == [("acc", 3), ("acc_norm", 3)]


def test_the_harnesss_code_runs_in_our_sandbox(roomy, hub_rows, monkeypatch):
    row = {"prompt": "def f():\n", "entry_point": "f", "test": "def check(f):\n    assert f() == 1\n"}
    hub_rows([row] * 2)
    bodies = ["    return 1", "    bytearray(2**29)\n    return 1"]
    monkeypatch.setattr(HarnessModel, "generate_until", lambda self, requests: bodies)
    options = {"model": roomy("ar"), "task": "harness:humaneval", "code_megabytes": 256}
    with pytest.raises(InputError, match="allow_code_execution"):
        diffusionlm.evaluate(**options)
    assert diffusionlm.evaluate(allow_code_execution=True, **options)[0].value == 0.5


def test_refusals(saved, mmlu):
    for options, message in [
        ({"task": "mmlu", "data": mmlu, "temperature": 1}, "generates nothing"),
        ({"task": "mmlu", "data": mmlu, "num_fewshot": 3}, "2 examples"),
        ({"task": "mmlu", "data": mmlu, "seq_len": 8}, "no windows"),
        ({"task": "agieval", "data": mmlu}, "no file of this task"),
        ({"task": "gpqa", "data": mmlu}, "data applies to"),
        ({"task": "mmlu", "data": mmlu}, "more than the model's context"),
    ]:
        with pytest.raises(InputError, match=message):
            diffusionlm.evaluate(model=saved / "ar", **options)
