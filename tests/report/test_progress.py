"""The line that shows while planning takes long, as a terminal displays it."""

import contextlib
import io
import os
import pty
import signal
import sys
import threading
import time
import warnings

import keras
import pyte
import pytest
import tensorflow as tf
from harness import kernel_arguments, kernel_product

import tf_xopt
from tf_xopt.passes import split
from tf_xopt.report import progress

ARGUMENTS = kernel_arguments()


class Terminal:
    def __init__(self):
        self._reader, writer = pty.openpty()
        os.set_blocking(self._reader, False)
        self.file = open(writer, "w", buffering=1, encoding="utf-8")  # noqa: SIM115
        self.screen, self.written, self._lock = pyte.Screen(200, 24), b"", threading.Lock()
        self._stream = pyte.ByteStream(self.screen)

    def lines(self):
        with self._lock:
            self.file.flush()
            time.sleep(0.02)  # for the kernel to pass it on
            with contextlib.suppress(BlockingIOError):
                while data := os.read(self._reader, 4096):
                    self.written += data
                    self._stream.feed(data)
            return [line.rstrip() for line in self.screen.display if line.strip()]

    def wait_for(self, words):
        deadline = time.monotonic() + 20
        while not any(words in line for line in self.lines()):
            assert time.monotonic() < deadline, self.lines()
        return self.lines()

    @contextlib.contextmanager
    def attached(self):
        with contextlib.redirect_stderr(self.file), contextlib.redirect_stdout(self.file):
            yield


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_FRAME_SECONDS", 0.01)
    terminal = Terminal()
    yield terminal
    terminal.file.close()
    os.close(terminal._reader)


@pytest.fixture
def while_planning(monkeypatch):
    """Has the splitter call something before it runs."""
    run = split.run
    return lambda action: monkeypatch.setattr(split, "run", lambda *arguments: (action(), run(*arguments))[1])


def explain(fn=kernel_product, limit="40KB"):
    return tf_xopt.function(fn, memory_limit=limit).explain(*ARGUMENTS)


def test_it_shows_the_step_and_is_cleared(terminal, while_planning):
    def fn(*arguments):
        return kernel_product(*arguments)

    fn.__name__, seen = "f[bold]\x1b[2J", []
    while_planning(lambda: seen.extend(terminal.wait_for("split within 40 KB")))
    with terminal.attached():
        print("before")
        explain(fn)
        print("after")
    assert seen[0] == "before" and seen[1].startswith("tf_xopt, ") and "planning f[bold]" in seen[1]
    assert terminal.lines() == ["before", "after"] and terminal.screen.cursor.y == 2
    assert not terminal.screen.cursor.hidden


def test_a_quick_plan_writes_nothing(terminal, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 600)
    with terminal.attached():
        str(explain())
    assert not terminal.lines() and not terminal.written


@pytest.mark.parametrize("stream", [io.StringIO(), None, object()], ids=["file", "none", "odd"])
def test_nothing_is_written_without_a_terminal(terminal, while_planning, monkeypatch, stream):
    monkeypatch.setenv("FORCE_COLOR", "1")
    while_planning(lambda: time.sleep(0.1))
    with contextlib.redirect_stderr(stream):
        explain()
    assert not isinstance(stream, io.StringIO) or not stream.getvalue()


def test_ctrl_c_clears_it(terminal, while_planning):
    while_planning(lambda: (terminal.wait_for("planning"), signal.raise_signal(signal.SIGINT)))
    handler, threads = signal.signal(signal.SIGINT, signal.default_int_handler), threading.active_count()
    with terminal.attached(), pytest.raises(KeyboardInterrupt):
        explain()
    signal.signal(signal.SIGINT, handler)
    assert not terminal.lines() and not terminal.screen.cursor.hidden
    assert threading.active_count() <= threads


def test_threads_share_one_line(terminal, while_planning):
    together, seen = threading.Barrier(3, timeout=20), []
    while_planning(lambda: (together.wait(), seen.append(terminal.wait_for("planning")), together.wait()))
    with terminal.attached():
        threads = [threading.Thread(target=explain) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [len(lines) for lines in seen] == [1, 1, 1] and not terminal.lines()


def test_from_a_py_function_beside_keras_s_bar(terminal, while_planning):
    @tf.function
    def step():
        return tf.py_function(lambda: explain().peak_bytes_after, [], tf.int64)

    while_planning(lambda: terminal.wait_for("planning"))
    with terminal.attached():
        print("Epoch 1")
        bar = keras.utils.Progbar(2, interval=0)
        bar.update(1)
        assert step() > 0
        bar.update(2)
    first, second = terminal.lines()
    assert first == "Epoch 1" and second.startswith("2/2") and "tf_xopt" not in second


def test_a_warning_gets_a_line_of_its_own(terminal):
    with terminal.attached(), warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: print(str(message)[:12], file=sys.stderr)
        with progress.showing("planning"):
            terminal.wait_for("planning")
            tf_xopt.function(kernel_product, memory_limit=10, disable_passes="split").explain(*ARGUMENTS)
    assert terminal.lines() == ["tf_xopt: ker"]
