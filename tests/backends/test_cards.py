import pytest
import tensorflow as tf
from cards import A100, T4, pretending
from harness import check, kernel_arguments, kernel_product, plan

from tf_xopt import options
from tf_xopt.backends import profile_for
from tf_xopt.backends.installed import installed_cards
from tf_xopt.backends.profiles import CARDS, GB, H100, card_profile
from tf_xopt.proto import options_pb2
from tf_xopt.tf_internals import placement

ARGUMENTS = kernel_arguments()


def test_the_option_offers_the_listed_cards():
    choices = options.FIELDS["device"].GetOptions().Extensions[options_pb2.choices]
    assert list(choices) == ["cpu", "gpu", *(f"gpu:{card}" for card in CARDS)]


@pytest.mark.parametrize(("card", "memory"), [("h100", 80), ("a100", 40), ("l4", 24), ("t4", 16)])
def test_the_default_limit_is_half_of_the_named_card(card, memory):
    report = plan(kernel_product, *ARGUMENTS, device=f"gpu:{card}").report
    assert (report["device"], report["card"], report["memory_limit"]) == ("gpu", card, memory * GB / 2)


def test_a_plan_for_a_named_card_runs_here():
    assert check(kernel_product, *ARGUMENTS, device="GPU:RTX 4090", tensor_size_threshold="10KB").loops


def test_plain_gpu_is_an_h100_where_there_is_none():
    with pretending([], []):
        assert profile_for("gpu") is H100


@pytest.mark.parametrize(
    ("model", "capability", "nearest", "float64", "has_tf32", "workspace"),
    [
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", (9, 0), "h100", (2, 1), True, 32),
        ("NVIDIA B200", (10, 0), "h100", (2, 1), True, 32),
        (*A100, "a100", (2, 1), True, 4),
        ("Tesla V100-SXM2-16GB", (7, 0), "a100", (2, 2), False, 4),
        ("NVIDIA L4", (8, 9), "l4", (64, 64), True, 4),
        ("NVIDIA A10G", (8, 6), "l4", (64, 64), True, 4),
        ("NVIDIA GeForce RTX 4090", (8, 9), "rtx4090", (64, 64), True, 4),
        ("NVIDIA GeForce RTX 5090", (12, 0), "rtx4090", (64, 64), True, 32),
        ("NVIDIA GeForce RTX 2080", (7, 5), "t4", (32, 32), False, 4),
        ("NVIDIA GeForce GTX 1080", (6, 1), "t4", (32, 32), False, 4),
        ("AMD Instinct MI300X", None, "h100", (2, 1), True, 32),
    ],
)
def test_a_card_gets_the_nearest_speeds(model, capability, nearest, float64, has_tf32, workspace):
    profile = card_profile(model, capability, 7 * GB)
    assert (profile.name, profile.card, profile.memory) == ("gpu", model, 7 * GB)
    assert profile.full_matrix_flop == CARDS[nearest].full_matrix_flop
    assert (profile.float64_elementwise_slowdown, profile.float64_matrix_slowdown) == float64
    assert (profile.has_tf32, profile.blas_workspace) == (has_tf32, workspace * 2**20)
    assert has_tf32 or profile.matrix_flop == profile.full_matrix_flop


def test_a_hidden_card_is_not_in_use():
    with pretending([A100, T4], [14 * GB], visible=[1]):
        assert (profile_for("gpu").card, profile_for("gpu").memory) == ("Tesla T4", 14 * GB)


@pytest.mark.parametrize(
    ("ordinals", "order"), [([None] * 3, [A100, A100, T4]), ([0, 1, 0], [A100, T4, A100])]
)
def test_logical_devices_are_numbered_as_tensorflow_does(ordinals, order):
    parts = [tf.config.LogicalDeviceConfiguration(1000, None, ordinal) for ordinal in ordinals]
    with pretending([A100, T4], [1, 2, 3], parts={0: parts[:2], 1: parts[2:]}):
        found = [(profile.card, profile.memory) for profile in installed_cards()]
    assert found == [(name, memory) for memory, (name, _) in enumerate(order, 1)]


@pytest.mark.parametrize("device", [None, "gpu"])
def test_the_default_limit_is_half_of_the_card_that_runs_the_call(device):
    with pretending([A100, T4], [70 * GB, 14 * GB]):
        assert plan(kernel_product, *ARGUMENTS, device=device).report["memory_limit"] == 35 * GB
        with tf.device("/GPU:1"):
            assert plan(kernel_product, *ARGUMENTS, device=device).report["memory_limit"] == 7 * GB


def test_tensorflow_tells_each_logical_device_s_memory():
    first, second, third = placement.local_memories("CPU")
    assert first == second == third > 0
