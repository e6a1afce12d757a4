"""How the command's process ends, and what reaches its stderr."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import tensorflow as tf

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
XOPT = [sys.executable, "-m", "tf_xopt"]
slow = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    """`endless` never returns from its session, and `out` is a model that must stay as it is."""
    for name, fn in {
        "endless": lambda x: tf.while_loop(lambda x: x < 9, lambda x: [tf.sin(x)], [x])[0],
        "out": lambda x: tf.sin(x),
    }.items():
        module = tf.Module()
        module.f = tf.function(fn, [tf.TensorSpec([])], autograph=False)
        tf.saved_model.save(module, str(tmp_path / name), module.f)
    (tmp_path / "tmp").mkdir()
    return tmp_path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def members(session):
    """The live processes of a session, with their command lines."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, _, own = (entry / "stat").read_text().rpartition(")")[2].split()[:4]
            if int(own) == session and state != "Z":
                found[int(entry.name)] = (entry / "cmdline").read_text()
    return found


@contextlib.contextmanager
def started(words, folder, stdout=subprocess.PIPE, program=XOPT, ignoring=(), **variables):
    def dispose():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN if number in ignoring else signal.SIG_DFL)

    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    environment |= {"TMPDIR": str(folder / "tmp"), **variables}
    pipes = {"stdout": stdout, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*program, *words], cwd=folder, env=environment, start_new_session=True, preexec_fn=dispose, **pipes
    ) as process:
        try:
            yield process
        finally:
            for member in members(process.pid):
                os.kill(member, signal.SIGKILL)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def ending(process):
    """Its status and its stderr. It must have left no process behind."""
    status = process.wait(120)
    assert not members(process.pid)
    return status, process.stderr.read()


def is_importing(process, folder):
    return any("libtensorflow" in Path(f"/proc/{pid}/maps").read_text() for pid in members(process.pid))


def is_verifying(process, folder):
    drafts = list(folder.glob("**/.xopt*/new/fingerprint.pb"))
    time.sleep(0.5 * bool(drafts))  # so that it has entered the session
    return bool(drafts)


def is_compiling(process, folder):
    return any("tfcompile" in line for line in members(process.pid).values())


VERIFY = ["convert", "endless", "out", "--verify"]


@pytest.mark.parametrize(
    ("words", "moment", "number", "send"),
    [
        (VERIFY, is_importing, signal.SIGINT, os.killpg),
        (VERIFY, is_verifying, signal.SIGTERM, os.kill),
        pytest.param(
            ["convert", "endless", "new", "--verify"], is_verifying, signal.SIGINT, os.killpg, marks=slow
        ),
        pytest.param(VERIFY, is_verifying, signal.SIGHUP, os.kill, marks=slow),
        pytest.param(["aot", "out", "built"], is_compiling, signal.SIGTERM, os.kill, marks=slow),
        pytest.param(["aot", "out", "built"], is_compiling, signal.SIGINT, os.killpg, marks=slow),
        (["run", "out/saved_model.pb"], is_importing, signal.SIGINT, os.killpg),
        (["run", "out/saved_model.pb"], is_importing, signal.SIGTERM, os.kill),
    ],
)
def test_a_signal_ends_it_quietly_and_leaves_nothing(words, moment, number, send, folder):
    before = contents(folder)
    with started(words, folder) as process:
        wait_until(lambda: moment(process, folder))
        send(process.pid, number)
        assert ending(process) == (-number, "")
    assert contents(folder) == before


@pytest.mark.parametrize("words", [["convert", "endless", "out"], ["convert", "--help"]])
def test_a_closed_pipe(words, folder):
    before, (reader, writer) = contents(folder), os.pipe()
    os.close(reader)
    with started(words, folder, writer) as process:
        os.close(writer)
        status, errors = ending(process)
    assert errors == ""
    assert status == -signal.SIGPIPE or "--help" in words  # argparse ignores a failed write
    assert contents(folder) == before


@slow
def test_an_ignored_signal_stays_ignored_and_a_killed_parent_takes_its_child_along(folder):
    with started(VERIFY, folder, ignoring=[signal.SIGHUP]) as process:
        wait_until(lambda: is_importing(process, folder))
        os.killpg(process.pid, signal.SIGHUP)
        wait_until(lambda: is_verifying(process, folder))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        wait_until(lambda: not members(process.pid))


@slow
@pytest.mark.parametrize(
    ("number", "cause", "last"),
    [
        (signal.SIGKILL, "", "it was killed, most likely because the memory ran out"),
        (signal.SIGSEGV, "sessions.py", "TensorFlow crashed (Segmentation fault)"),
    ],
)
def test_a_child_s_death_is_reported(number, cause, last, folder):
    before = contents(folder)
    with started(VERIFY, folder) as process:
        wait_until(lambda: is_verifying(process, folder))
        [child] = members(process.pid).keys() - {process.pid}
        os.kill(child, number)
        status, errors = ending(process)
    assert (status, errors.splitlines()[-1]) == (128 + number, f"xopt: error: {last}")
    assert cause in errors
    assert contents(folder) == before


def test_a_crash_shows_its_cause(folder):
    before = contents(folder)
    with started(["aot", "out", "text", "--emit=hlo"], folder, XLA_FLAGS="--xla_no_such_flag") as process:
        status, errors = ending(process)
    assert status != 0
    assert "--xla_no_such_flag" in errors
    assert errors.splitlines()[-1].startswith("xopt: error: TensorFlow crashed")
    assert contents(folder) == before


def test_progress_and_warnings_reach_a_terminal_and_other_noise_does_not(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    code = """if True:
        import logging, os, sys, warnings
        from tf_xopt import XoptWarning
        from tf_xopt.cli import process

        def work():
            os.write(2, b"from C++")
            logging.getLogger("tensorflow").warning("deprecated")
            warnings.warn("another library's")
            warnings.warn(f"tf_xopt: {sys.stderr.isatty()}", XoptWarning)
            return 3

        sys.exit(process.supervised(work))
    """
    screen, terminal = os.openpty()
    assert subprocess.run([sys.executable, "-c", code], stderr=terminal).returncode == 3
    os.close(terminal)
    assert os.read(screen, 999) == b"xopt: warning: True\r\n"
    os.close(screen)


@slow
def test_tensorflow_s_logs_come_only_when_asked_for(folder):
    words = ["convert", "out", "new", "--verify"]
    with started(words, folder, TF_CPP_MIN_LOG_LEVEL="0") as process:
        assert "cpu_feature_guard.cc" in ending(process)[1]
    with started(words, folder, TF_CPP_MIN_LOG_LEVEL="3") as process:
        assert ending(process) == (0, "")
    with started(["aot", "out", "built"], folder) as process:
        assert ending(process) == (0, "")
    with started([*words, "--outputs=nothing"], folder) as process:
        status, errors = ending(process)
    assert (status, len(errors.splitlines())) == (1, 1)


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_script_s_signals_are_as_under_python(number, folder):
    script = """
        import os, signal, sys, time
        print([signal.getsignal(n) for n in signal.Signals], signal.pthread_sigmask(signal.SIG_BLOCK, []))
        os.write(2, b"the script's own\\n")
        try:
            print("ready", flush=True)
            time.sleep(100)
        finally:
            print("unwound")
    """
    (folder / "script.py").write_text(textwrap.dedent(script))
    endings = []
    for program in ([sys.executable], [*XOPT, "run"]):
        with started(["script.py"], folder, program=program) as process:
            printed = process.stdout.readline() + process.stdout.readline()
            process.send_signal(number)
            status, errors = ending(process)
            lines = errors.splitlines()
            endings.append((status, printed + process.stdout.read(), lines[0], lines[-1]))
    assert endings[0] == endings[1]
