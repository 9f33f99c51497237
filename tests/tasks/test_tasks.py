import builtins
import json
from fractions import Fraction

import pytest

import diffusionlm
from diffusionlm import InputError
from diffusionlm.data.options import SourceOptions
from diffusionlm.data.problems import read_problems
from diffusionlm.data.source import Source
from diffusionlm.tasks.answers import final_number
from diffusionlm.tasks.base import Problem
from diffusionlm.tasks.registry import GENERATORS, TASKS
from diffusionlm.tasks.rewards import Rewards, think_format


def problems(data, task):
    return list(read_problems(Source(data, SourceOptions()), TASKS[task]))


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("It costs $29.00", "29"),
        ("So there are 1,000.", "1000"),
        ("1,2", "2"),
        ("x is -3", "-3"),
        ("He lost -$4.50", "-4.5"),
        ("10-3", "3"),
        ("007", "7"),
        ("1.25E+03", "1250"),
        ("about .5", "0.5"),
        ("#### 1/2", "0.5"),
        ("5 + 5 = 10\n#### 10\nThat took 2 steps", "10"),
        ("#### Step 1\nWe get 8", "8"),
        ("The answer is 6 + 1 = 7 apples in 2 bags", "7"),
        ("so \\boxed{\\$1{,}200} for 3", "1200"),
        ("<think>maybe #### 4</think><answer>5</answer> 6", "5"),
        ("It is 12.\n\nQuestion: What is 9 + 9?\nAnswer: 18", "12"),
        ("Question: what is 3 + 4?\nAnswer: 7", "7"),
        ("9" * 5000, "9" * 5000),
        ("A: Janet has 16 eggs.\nThe answer is 18.", "18"),
        ("Answer: She has 16 - 7 = 9 left.\nShe makes 9 * 2 = 18 dollars.", "18"),
        ("#### 1. Eggs\n#### **Step 2: money**\n#### 3. Total\nShe makes 18.", "18"),
        ("The answer is 18. Check: 18 / 2 = 9.", "18"),
        ("**Final Answer:** 18 dollars for 9 eggs", "18"),
        ("Final Answer:\n$18 for 9 eggs", "18"),
        ("\\boxed{10,\\!000}", "10000"),
        ("Let's solve it.\n\n**Problem:** 9 eggs at $2\n\\boxed{18}", "18"),
        ("<think>1\nProblem: eggs</think>\\boxed{18}", "18"),
        ("no idea", None),
    ],
)
def test_numbers_are_read_as_numbers(text, number):
    assert final_number(text) == number


@pytest.mark.parametrize("name", GENERATORS)
def test_splits_are_disjoint_and_every_worked_solution_is_right(name):
    splits = [problems(f"{name}:{split},rows=300", name) for split in ("train", "validation", "test")]
    assert len({problem.prompt for split in splits for problem in split}) == 900
    assert all(TASKS[name].is_right(problem, problem.row["completion"]) for problem in splits[0])
    others = [TASKS[name].is_right(a, b.row["completion"]) for a, b in zip(*splits[:2], strict=True)]
    assert sum(others) < 10
    assert problems(f"{name}:test,rows=5", name) == splits[2][:5]


def test_arithmetic_adds_up_and_a_small_space_runs_out():
    for problem in problems("arithmetic:terms=5,digits=3,rows=50", "arithmetic"):
        assert sum(map(int, problem.prompt[:-3].replace("-", "+-").split("+"))) == int(problem.answer)
    found = [
        problems(f"arithmetic:{split},digits=1,terms=2", "arithmetic") for split in ("train", "validation", "test")
    ]
    assert sum(map(len, found)) == 100 + 45


@pytest.mark.parametrize("name", ["sudoku:dev", "sudoku:blanks=13", "sudoku:size=9", "arithmetic:rows=x"])
def test_a_bad_setting_is_named(name):
    with pytest.raises(InputError, match=name.split(":")[0]):
        problems(name, "sudoku")


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("<answer>8 / (3 - 8/3)</answer>", True),
        ("\\boxed{8 \\div (3 - 8 \\div 3)} = 24", True),
        ("So:\n8/(3-8/3) = 24", True),
        ("\\boxed{8 \\div \\left(3 - 8/3\\right)}", True),
        ("Answer: **24 = 8/(3-8/3)**", True),
        ("To make 24:\n\\[\n8/(3-8/3)\n\\]", True),
        ("24", False),
        ("8*3", False),
        ("8*3*(8-8+3)/3", False),
        ("8*8/(3-3)", False),
        ("8**8**3**3", False),
        ("(" * 150, False),
        ("__import__('os').getcwd()", False),
    ],
)
def test_countdown_uses_each_number_once_in_exact_arithmetic(text, right):
    assert 8 / (3 - Fraction(8, 3)) == 24
    assert TASKS["countdown"].is_right(Problem("", row={"nums": [3, 3, 8, 8], "target": 24}), text) == right


def test_puzzles_are_read_in_their_publishers_formats(tmp_path):
    (tmp_path / "sudoku.csv").write_text("Puzzle,Solution\n0000432114323214,2143432114323214\n1200000000000000,1\n")
    first, open_ended = problems(tmp_path / "sudoku.csv", "sudoku")
    right = TASKS["sudoku"].is_right
    assert "0000\n4321" in first.prompt
    assert right(first, "<answer>2 1 4 3\n4321\n1432\n3214</answer>")
    assert not right(first, "1234341221434321")
    assert right(open_ended, "1234341221434321")
    assert not right(open_ended, "1234214334124321")  # rows and columns hold, but not boxes
    (tmp_path / "countdown.jsonl").write_text('{"input": "30,100,93", "output": "23"}')
    assert TASKS["countdown"].is_right(*problems(tmp_path / "countdown.jsonl", "countdown"), "30-(100-93)")


@pytest.mark.parametrize(
    ("reference", "text", "right"),
    [
        ("\\frac{1}{2}", "So the answer is $0.5$.", True),
        ("First this. Then $\\boxed{2\\sqrt{2}}$.", "\\boxed{\\sqrt{8}}", True),
        ("\\left( 3, \\frac{\\pi}{2} \\right)", "\\boxed{(3,\\pi/2)}", True),
        ("x^2+2x+1", "We get $(x+1)^2$.", True),
        ("1/2", "The answer is $$\\frac{1}{2}$$", True),
        ("\\sqrt2", "The final answer is:\n\\[ \\sqrt{2} \\]", True),
        ("42", "The answer is **42**. I hope it helps.", True),
        ("11", "They cost $5 and $6, so 11", True),
        ("2", "So it is \\(\\sqrt{2}\\) units.", False),
        ("-3", "\\boxed{3}", False),
        ("4", "\\boxed{len('four')}", False),
    ],
)
def test_maths_is_compared_by_meaning_and_never_run(reference, text, right, monkeypatch):
    def spy(code, *scopes, real=builtins.eval):
        assert "four" not in str(code)
        return real(code, *scopes)

    monkeypatch.setattr("sympy.parsing.sympy_parser.eval", spy, raising=False)
    assert TASKS["math"].is_right(Problem("", reference), text) == right


def test_a_problem_that_cannot_be_checked_is_named(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"problem": "a", "answer": 0}\n{"problem": "b", "answer": "many"}')
    with pytest.raises(InputError, match="line 2: it has no answer that is a number"):
        problems(path, "gsm8k")
    with pytest.raises(InputError, match="line 1: it needs a puzzle"):
        problems(path, "sudoku")
    path.write_text('{"problem": "a", "answer": "1250,5"}')
    with pytest.raises(InputError, match="is not one number"):
        problems(path, "gsm8k")


def test_rewards_add_up():
    texts = ["<think>a</think> 4", " <think>a</think>", "x<think>a</think>4", "<think><think>a</think>4", "5"]
    assert [think_format(Problem(""), text) for text in texts] == [1, 0, 0, 0, 0]
    rewards = Rewards(TASKS["gsm8k"], [(think_format, 0.25)])
    assert [rewards(Problem("", "#### 4"), text) for text in texts[::2]] == [(1.25, True), (1, True), (0, False)]


def test_evaluation_checks_answers_as_rewards_do(saved, tmp_path, lenient_task):
    prompts = ["The cat", "The dog", "An owl", "The fox hid", "A"]
    (tmp_path / "rows.json").write_text(json.dumps([{"question": prompt, "answer": "1"} for prompt in prompts]))
    [metric] = diffusionlm.evaluate(model=saved / "ar", task=lenient_task, data=tmp_path / "rows.json", num_samples=4)
    texts = [result.text for result in diffusionlm.load(saved / "ar").generate(prompts, num_samples=4)]
    assert 0 < metric.value == sum(len(text) % 2 == 0 for text in texts) / 20 < 1
