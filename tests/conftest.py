import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The workers use the cores. Compiling one program in parts would only add work.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

import pytest
import tensorflow as tf

# The other devices are for the tests of tf.distribute, and must be asked for before TensorFlow starts.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)
tf.get_logger().setLevel("ERROR")


def pytest_collection_finish():
    """With TensorFlow loaded, each full garbage collection takes half a second."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    """A pass that fails must fail the test, and not be rolled back."""
    monkeypatch.setenv("XOPT_FLAGS", "--strict")


@pytest.fixture(params=[True, False], ids=["xla", "executor"])
def jit(request):
    return request.param


@pytest.fixture
def eager():
    """Small programs get the algebra and the blocks that large ones would."""
    from forcing import eager_algebra

    with eager_algebra():
        yield
