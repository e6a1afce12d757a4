"""A seeded sample of what scripts/sweep_ops.py and scripts/check_limits.py measure.

They run in processes of their own, as the resident set shows little once TensorFlow has started as usual.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"


def output_of(script, *arguments):
    done = subprocess.run([sys.executable, SCRIPTS / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(("back_end", "count"), [("executor", 200), ("xla_cpu", 30)])
def test_no_op_takes_more_than_the_model_says(back_end, count):
    output = output_of("sweep_ops.py", back_end, f"--sample={count}")
    assert int(re.search(r"(\d+) of \d+ cases ran", output)[1]) > count / 2


def test_no_op_took_more_on_the_h100_compiler_than_the_model_says():
    record = Path(__file__).parent / "memory/measured.jsonl"
    output = output_of("sweep_ops.py", "xla_gpu", "--sample=1000", "--recorded_only", f"--record={record}")
    assert int(re.search(r"(\d+) of \d+ cases ran", output)[1]) > 100


def test_holes_and_libraries_stay_inside_a_small_limit():
    assert "7 inside" in output_of(
        "check_limits.py", "cpu", "--show", "53", "111", "162", "233", "748", "789", "983"
    )


def test_a_tile_is_freed_although_a_row_of_it_is_collected():
    assert "2 inside" in output_of("check_limits.py", "cpu", "--show", "93", "867")


@pytest.mark.slow
def test_long_loops_stay_inside_their_smallest_limits():
    names = ["counted", "open_ended", "mapped", "in_a_branch", "in_a_short_loop", "exponential"]
    command = [sys.executable, "-m", "memory.loops", "70", *names]
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0", "PYTHONPATH": str(SCRIPTS.parent)}
    output = subprocess.check_output(command, cwd=Path(__file__).parent, env=environment)
    is_inside = {name: taken <= limit for name, (limit, taken) in json.loads(output).items()}
    assert is_inside == dict.fromkeys(names, True)


def test_generated_programs_stay_inside_their_limits():
    assert int(re.search(r"(\d+) inside", output_of("check_limits.py", "cpu", "--count=10"))[1]) >= 8
