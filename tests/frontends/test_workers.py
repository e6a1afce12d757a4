"""One function, spread over two worker processes on the loopback address."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from harness import EXAMPLES, split_reports

ENVIRONMENT = {**os.environ, "XOPT_FLAGS": "--strict", "no_proxy": "127.0.0.1"}


@contextmanager
def workers(scene):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
    with ExitStack() as stack:
        started = []
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = {**ENVIRONMENT, "TF_CONFIG": config, "PYTHONHASHSEED": str(index)}
            command = [sys.executable, Path(__file__).with_name("on_workers.py"), scene]
            started.append(
                stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
            )
            stack.callback(started[-1].kill)
        yield started


def seen_by(worker):
    return json.loads(worker.communicate(timeout=150)[0])


def test_two_workers():
    """One test, as they take long to start."""
    with workers("work") as started:
        first, second = map(seen_by, started)
    for seen in (first, second):
        assert max(seen["values"].values()) < 1e-5 and seen["draws"]["error"] < 1e-5
        assert seen["two_devices_each"]["replicas"] == 4 and seen["two_devices_each"]["error"] < 1e-5
    assert first["draws"]["drawn"] == second["draws"]["drawn"]
    assert first["training"] == second["training"] and first["training"]["steps"] == 2

    messages = {
        "shapes": r"ValueError: .* shapes\. Worker 0 has float32\[203, 3\].* worker 1 float32\[202, 3\]",
        "nothing to spread": "ValueError: .* different shapes",
        "in a graph": "(?s)InvalidArgumentError: .* different shapes",
        "options": "ValueError: .* different options.* worker 1 fast_math: true",
        "plans": "ValueError: .* different plans",
        "functions": "ValueError: .* different functions",
        "a small entry": "ValueError: .* different values",
        "an embedding": "ValueError: .* different values",
        "an assertion": "(?s)InvalidArgumentError: .*is positive",
        "values": "ValueError: .* different values in 'v'",
    }
    for seen in (first["mismatches"], second["mismatches"]):
        assert all(re.match(message, seen[name]) for name, message in messages.items()), seen
        assert seen["afterwards"] < 1e-5
    assert "worker 1 could not make the call, with MemoryLimitError" in first["mismatches"]["refusal"]
    assert re.search(
        "worker 1 could not make the call.* Dimensions must be equal", first["mismatches"]["trace"]
    )
    assert second["mismatches"]["refusal"].startswith("MemoryLimitError")


def test_a_call_that_fails_on_one_worker_fails_on_all():
    with workers("failure") as started:
        first, second = (seen_by(worker)["lone_failure"] for worker in started)
    assert "failed on worker 1 alone" in first["raised"] and "division by zero" in second["raised"]
    assert first["threads"] < 20  # a timeout leaves none behind


def test_a_lost_worker_leaves_variables_as_they_were():
    with workers("loss") as started:
        seen = seen_by(started[0])["lost_worker"]
    assert seen["raised"].startswith(("DeadlineExceededError", "UnavailableError")), seen
    assert seen["is_kept"] and seen["timeouts"] < 1.5


@pytest.mark.slow
def test_the_gaussian_process_example(tmp_path):
    command = [sys.executable, EXAMPLES / "gaussian_process_on_workers.py", "--points=6000"]
    environment = {**ENVIRONMENT, "XOPT_FLAGS": f"--strict --dump_to={tmp_path}"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stderr
    first, second = re.findall(r"worker \d: (\d+) steps, and an RMS error of (\S+)", run.stdout)
    assert first == second and float(first[1]) < 0.06
    assert [report["received_bytes"] >= 12_000 for report in split_reports(tmp_path)] == [True] * 2
