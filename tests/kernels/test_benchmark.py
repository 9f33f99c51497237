import json
import subprocess
import sys
from pathlib import Path


def test_the_benchmark_runs_every_part():
    script = Path(__file__).parents[2] / "kernels/benchmark.py"
    command = [sys.executable, script, "--preset", "tiny", "--lengths", "64", "--repeats", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    parts = {json.loads(line).get("part") for line in done.stdout.splitlines()}
    assert parts == {None, "check", "attention", "decoding", "training"}
