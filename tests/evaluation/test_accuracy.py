import itertools
import json
import os
import time
from pathlib import Path

import pytest

import diffusionlm
from diffusionlm import InputError
from diffusionlm.cli.main import main
from diffusionlm.evaluation import completing
from diffusionlm.evaluation.accuracy import pass_at
from diffusionlm.language_model import LanguageModel
from diffusionlm.tasks.programs import Sandbox
from diffusionlm.tasks.registry import generated_rows

ADD = {"task_id": "T/0", "prompt": 'def add(a, b):\n    """Sum."""\n', "entry_point": "add"}
ADD["test"] = "def check(f):\n    assert f(2, 3) == 5\n"
PAIR = {"input": [[1, 0]], "output": [[0, 1], [1, 0]]}


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rows_of(out):
    return [json.loads(line) for line in (out / "rows.jsonl").read_text().splitlines()]


def scores(task, predictions, **options):
    metrics = diffusionlm.evaluate(task=task, predictions=predictions, **options)
    return {m.metric: (m.value, m.count) for m in metrics}


@pytest.mark.parametrize(
    ("task", "fields", "right", "wrong"),
    [
        ("gsm8k", {"answer": "2+2=4\n#### 1,000"}, "It is $1000.00.", "1000 - 1 = 999"),
        ("math", {"answer": "\\frac{1}{2}"}, "So \\boxed{0.5}", "\\boxed{2}"),
        ("countdown", {"nums": [2, 3, 4], "target": 10}, "#### 2*3+4", "#### 10"),
        ("sudoku", {"puzzle": "0234341221434320"}, "1234\n3412\n2143\n4321", "2234\n3412\n2143\n4321"),
        ("arc_agi", {"output": PAIR["output"]}, "```json\n[[0, 1],\n [1, 0]]\n```", "0 1 1 0"),
        ("arc_agi", {"test": [PAIR]}, "01\n10.\nRows:\n2\n\nInput:\n5 5", "0 1\n1 0\n0 0"),
    ],
)
def test_predictions_need_no_model_or_prompt(tmp_path, task, fields, right, wrong):
    path = written(tmp_path / "p.jsonl", [fields | {"completion": text} for text in (right, wrong, "", None)])
    assert scores(task, path, out=tmp_path / "out") == {"accuracy": (0.25, 4)}
    assert [row["right"] for row in rows_of(tmp_path / "out")] == [True, False, False, False]
    assert scores(task, tmp_path / "out" / "rows.jsonl") == {"accuracy": (0.25, 4)}


def test_a_completion_is_never_its_own_answer(tmp_path):
    with pytest.raises(InputError, match="line 1: it has no answer"):
        scores("gsm8k", written(tmp_path / "p.jsonl", [{"prompt": "1+1", "completion": "3"}]))


def test_pass_at_k_is_the_mean_over_subsets(tmp_path):
    for right, k in itertools.product(range(6), range(1, 6)):
        subsets = [min(subset) < right for subset in itertools.combinations(range(5), k)]
        assert pass_at(k, 5, right) == pytest.approx(sum(subsets) / len(subsets))
    rows = [{"question": q, "answer": "1", "completion": c} for q, c in ["a1", "b2", "a2", "b2"]]
    path = written(tmp_path / "p.jsonl", rows)
    assert scores("gsm8k", path, pass_at=[2]) == {"accuracy": (0.25, 2), "pass@2": (0.5, 2)}
    with pytest.raises(InputError, match="pass@3 needs more samples"):
        scores("gsm8k", path, pass_at=[3])


def test_samples_are_matched_to_data_by_order(tmp_path, capsys):
    texts = [{"text": row["completion"]} for row in generated_rows("countdown", "rows=3", "test") for _ in range(2)]
    arguments = ["eval", "--task", "countdown", "--data", "countdown:rows=3", "--json", "--predictions"]
    main([*arguments, str(written(tmp_path / "p.jsonl", texts)), "--num_samples", "2"])
    line = {"task": "countdown", "metric": "accuracy", "value": 1, "stderr": 0, "count": 3}
    assert json.loads(capsys.readouterr().out) == line
    with pytest.raises(InputError, match="6 rows for 3 problems"):
        scores("countdown", tmp_path / "p.jsonl", data="countdown:rows=3")


def test_samples_that_name_their_problem_are_matched_by_that(tmp_path, questions):
    rows = [{"question": f"The cat {n}", "response": str(n)} for n in (1, 1, 0, 0, 2, 2)]
    options = {"data": questions, "completion_column": "response"}
    assert scores("gsm8k", written(tmp_path / "p.jsonl", rows), limit=2, **options) == {"accuracy": (1, 2)}
    with pytest.raises(InputError, match="no completion for 17 problems"):
        scores("gsm8k", tmp_path / "p.jsonl", **options)
    with pytest.raises(InputError, match="6 rows for 2 problems"):
        scores("gsm8k", written(tmp_path / "p.jsonl", [{"response": "1"}] * 6), limit=2, **options)


def test_an_arc_tasks_point_is_shared_among_its_tests(tmp_path):
    (folder := tmp_path / "arc").mkdir()
    for name, count in ("a", 2), ("b", 1):
        (folder / f"{name}.json").write_text(json.dumps({"train": [PAIR], "test": [PAIR] * count}))
    path = written(tmp_path / "p.jsonl", [{"completion": text} for text in ("0 1\n1 0", "1", "0 1\n1 0")])
    assert scores("arc_agi", path, data=folder, out=tmp_path / "out") == {"accuracy": (0.75, 2)}
    assert scores("arc_agi", tmp_path / "out" / "rows.jsonl") == {"accuracy": (0.75, 2)}
    assert rows_of(tmp_path / "out")[0]["prompt"] == "Input:\n1 0\nOutput:\n0 1\n1 0\n\nInput:\n1 0\nOutput:\n"


def test_code_runs_only_when_allowed_and_within_limits(tmp_path):
    mark = tmp_path / "ran"
    completions = {
        f"    open({str(mark)!r}, 'w')\n    return a + b\n": True,
        "Here:\n```python\ndef add(a, b):\n    return b + a\n```\nDone.": True,
        "    return a + b\n```\nUse:\n```python\nadd(1, 2)\n```": True,
        "    return a - b\n": False,
        "    raise ValueError\n": False,
        "    while True: pass\n": False,
        "    bytearray(2**29)\n    return a + b\n": False,
        "    raise SystemExit(0)\n": False,
        "    import os; os._exit(0)\n": False,
        "    import os; return a + b + ('PATH' in os.environ) + len(os.listdir())\n": True,
    }
    path = written(tmp_path / "p.jsonl", [{"task_id": "T/0", "completion": text} for text in completions])
    options = {"data": written(tmp_path / "problems.jsonl", [ADD]), "code_seconds": 2, "code_megabytes": 256}
    with pytest.raises(InputError, match="allow_code_execution"):
        scores("humaneval", path, **options)
    assert not mark.exists()
    found = scores("humaneval", path, allow_code_execution=True, pass_at=[8], out=tmp_path / "out", **options)
    assert found == {"pass@1": (0.4, 1), "pass@8": (1, 1)} and mark.exists()
    assert [row["right"] for row in rows_of(tmp_path / "out")] == [*completions.values()]


def test_what_a_program_starts_ends_with_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    assert Sandbox(10, 512).passes(f"import os, time\nf = open({str(pipe)!r}, 'w')\nos.fork() or time.sleep(600)")
    for _ in range(200):
        try:
            assert os.read(reader, 1) == b""  # no process has it open any more
            return
        except BlockingIOError:
            time.sleep(0.05)
    pytest.fail("the child is still running")


@pytest.fixture
def asked(monkeypatch):
    """The prompts that reach the model."""
    prompts, completions = [], LanguageModel.completions
    monkeypatch.setattr(LanguageModel, "completions", lambda *a: (prompts.extend(a[1]), completions(*a))[1])
    return prompts


@pytest.fixture
def questions(tmp_path):
    return written(tmp_path / "q.jsonl", [{"question": f"The cat {n}", "answer": f"So #### {n}"} for n in range(20)])


def test_few_shot_prompts_leave_out_the_tested_rows(make_model, questions, asked, tmp_path):
    model = make_model("ar", context=256)
    model.tokenizer.ensure_chat_template()
    model.save(tmp_path / "m")
    options = {"model": tmp_path / "m", "task": "gsm8k", "data": questions, "limit": 1, "max_new_tokens": 2}
    for chat in (False, True):
        diffusionlm.evaluate(num_fewshot=2, fewshot_data=questions, chat=chat, **options)
    shown = "Question: The cat 1\nAnswer: So #### 1\n\nQuestion: The cat 2\nAnswer: So #### 2\n\n"
    assert asked[0] == f"{shown}Question: The cat 0\nAnswer:"
    assert [m["content"] for m in asked[1]] == ["The cat 1", "So #### 1", "The cat 2", "So #### 2", "The cat 0"]
    with pytest.raises(InputError, match="needs fewshot_data"):
        diffusionlm.evaluate(num_fewshot=2, **options)
    diffusionlm.evaluate(**options | {"task": "arithmetic", "data": "arithmetic:digits=1", "num_fewshot": 1})
    [row] = generated_rows("arithmetic", "digits=1,rows=1", "train")
    assert asked[2].startswith(f"{row['prompt']}{row['completion']}\n\n")


@pytest.mark.parametrize("family", ["ar", "masked"])
def test_a_long_prompt_is_refused_unless_it_may_be_cut(saved, questions, tmp_path, family):
    options = {"model": saved / family, "task": "gsm8k", "data": questions, "limit": 2, "max_new_tokens": 4}
    options |= {"num_fewshot": 5, "fewshot_data": questions}
    with pytest.raises(InputError, match="context is 64"):
        diffusionlm.evaluate(**options)
    diffusionlm.evaluate(truncate=True, out=tmp_path / "out", **options)
    assert json.loads((tmp_path / "out" / "results.json").read_text())["truncated"] == 2


def test_an_evaluation_resumes_and_records_itself(saved, questions, asked, lenient_task, tmp_path, monkeypatch):
    monkeypatch.setattr(completing, "_BATCHES_IN_A_CHUNK", 2)
    options = {"model": saved / "block", "task": lenient_task, "data": questions, "max_new_tokens": 5, "seed": 3}
    options |= {"pass_at": [2], "batch_size": 4, "dtype": "float32"}
    whole, out = diffusionlm.evaluate(out=tmp_path / "whole", **options), tmp_path / "out"
    diffusionlm.evaluate(out=out, limit=9, **options)
    (out / "progress.jsonl").write_bytes((out / "progress.jsonl").read_bytes()[:-9])  # killed in mid-write
    asked.clear()
    assert diffusionlm.evaluate(out=out, **options) == whole and 0 < whole[0].value < whole[1].value
    assert len(asked) == 12
    assert diffusionlm.evaluate(task=lenient_task, predictions=out / "rows.jsonl") == whole[:1]

    prompts = [f"The cat {n}" for n in range(20)]
    direct = diffusionlm.load(saved / "block", dtype="float32").generate(
        prompts, num_samples=2, max_new_tokens=5, seed=3
    )
    assert [row["completion"] for row in rows_of(out)] == [completion.text for completion in direct]
    record = json.loads((out / "results.json").read_text())
    assert record["metrics"] == [vars(metric) for metric in whole]
    assert record["settings"]["seed"] == 3 and {"diffusionlm", "torch"} <= record["versions"].keys()
    with pytest.raises(InputError, match="seed was 3, now 4"):
        diffusionlm.evaluate(out=out, **options | {"seed": 4})
    with pytest.raises(InputError, match="not an evaluation"):
        diffusionlm.evaluate(out=Path(questions).parent, **options)


def test_other_weights_do_not_resume_an_evaluation(make_model, text_file, tmp_path):
    options = {"model": tmp_path / "m", "task": "perplexity", "data": text_file, "out": tmp_path / "out"}
    make_model("ar").save(tmp_path / "m")
    assert diffusionlm.evaluate(**options) == diffusionlm.evaluate(**options)
    (tmp_path / "m").rename(tmp_path / "old")
    make_model("ar", seed=1).save(tmp_path / "m")
    with pytest.raises(InputError, match="weights was"):
        diffusionlm.evaluate(**options)


def test_eval_makes_a_plan_that_sample_follows(saved, make_model, questions, lenient_task, tmp_path, capsys):
    verifier = make_model("ar")
    verifier.transformer.add_score_head("soft")
    verifier.save(tmp_path / "v")
    shared = [str(saved / "block"), "--search", "optimal", "--budget", "4", "--verifier", str(tmp_path / "v")]
    shared += ["--plan", str(tmp_path / "plan.json"), "--max_new_tokens", "4", "--task", lenient_task, "--json"]
    main(["eval", *shared, "--data", str(questions), "--limit", "2", "--validation_data", str(questions)])
    found = {line["metric"]: line["value"] for line in map(json.loads, capsys.readouterr().out.splitlines())}
    main(["sample", *shared, "--prompts", str(questions)])
    lines = [*map(json.loads, capsys.readouterr().out.splitlines())]
    assert len(lines) == 20 and {"text", "token_ids", "finish_reason", "forward_passes"} <= lines[0].keys()
    for cost in ("generated_tokens", "model_tokens", "verifier_tokens", "forward_passes"):
        assert found[cost] == (lines[0][cost] + lines[1][cost]) / 2 > 0


def test_two_processes_split_the_rows_and_equal_one(launch, saved, questions, tmp_path):
    options = {
        "task": "gsm8k",
        "data": questions,
        "limit": 5,
        "max_new_tokens": 9,
        "num_samples": 2,
        "dtype": "float32",
    }
    [one] = diffusionlm.evaluate(model=saved / "block", out=tmp_path / "one", **options)
    done = launch(["-m", "diffusionlm", "eval", saved / "block", "--json"], options | {"out": tmp_path / "two"})
    assert json.loads(done.stdout) == vars(one)
    alone, split = (rows_of(tmp_path / name) for name in ("one", "two"))
    assert [row["completion"] for row in split] == [row["completion"] for row in alone]
    assert len({row["seconds"] for row in split}) == 2  # each process timed its own share
