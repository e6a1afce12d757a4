"""KerasHub's tasks within a limit, with tiny random backbones."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import integers, split_reports

import tf_xopt

hub = pytest.importorskip("keras_hub", exc_type=ImportError)
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
LENGTH, LIMIT = 256, 2_000_000  # as written, the prompts' attention scores take 2.1 MB each time
PROMPTS = {
    "token_ids": integers(60, 2, LENGTH).numpy(),
    "padding_mask": np.arange(LENGTH) < np.array([[LENGTH - 6], [LENGTH - 4]]),
}
SAMPLERS = {
    "greedy": lambda: "greedy",
    "top_k": lambda: hub.samplers.TopKSampler(5, seed=1),
    "top_p": lambda: hub.samplers.TopPSampler(0.9, seed=1),
    "random": lambda: hub.samplers.RandomSampler(seed=1),
    "beam": lambda: hub.samplers.BeamSampler(2),
    "contrastive": lambda: hub.samplers.ContrastiveSampler(2),
}


def new_model(preprocessor=None):
    keras.utils.set_random_seed(0)
    backbone = hub.models.GPT2Backbone(60, 2, 4, 8, 16, max_sequence_length=LENGTH)
    backbone.set_weights([10 * w if w.ndim > 1 else w for w in backbone.get_weights()])  # for varied tokens
    tf.random.set_seed(None)
    return hub.models.GPT2CausalLM(backbone, preprocessor)


def tokens(model, sampler, **compile_arguments):
    """Of two calls, so that a sampler's seed moves on."""
    model.compile(sampler=SAMPLERS[sampler](), **compile_arguments)
    return [model.generate(PROMPTS, stop_token_ids=[59])["token_ids"] for _ in range(2)]


@pytest.mark.parametrize(
    "sampler", [name if name == "top_k" else pytest.param(name, marks=pytest.mark.slow) for name in SAMPLERS]
)
def test_generate(sampler, jit, tmp_path):
    limit = 2 * LIMIT if sampler == "beam" else LIMIT  # each beam has a cache
    model = tf_xopt.optimize_model(new_model(), memory_limit=limit, jit_compile=jit, dump_to=tmp_path)
    np.testing.assert_array_equal(tokens(model, sampler), tokens(new_model(), sampler, jit_compile=jit))
    [report] = split_reports(tmp_path)
    assert report["peak_bytes_after"] <= limit


def test_generate_under_install(jit, tmp_path):
    want = tokens(new_model(), "greedy", jit_compile=jit)
    with tf_xopt.install(memory_limit=LIMIT, all_functions=not jit, dump_to=tmp_path):
        np.testing.assert_array_equal(tokens(new_model(), "greedy", jit_compile=jit), want)
    assert len(split_reports(tmp_path)) == 1


@pytest.mark.slow
def test_a_refusal_and_then_another_sampler():
    model = tf_xopt.optimize_model(new_model(), memory_limit="10KB", jit_compile=False)
    with pytest.raises(tf_xopt.MemoryLimitError, match=r"test_keras_hub\.py:\d+") as refusal:
        tokens(model, "greedy")
    tf_xopt.optimize_model(model, memory_limit=100 * refusal.value.smallest_limit)
    for sampler in ("greedy", "random"):
        np.testing.assert_array_equal(tokens(model, sampler), tokens(new_model(), sampler))


@pytest.mark.slow
def test_a_task_s_preprocessor_is_applied_before_explaining(tmp_path):
    vocabulary = {token: i for i, token in enumerate(["<|endoftext|>", "a", "b", "ab", "Ġ"])}
    tokenizer = hub.models.GPT2Tokenizer(vocabulary, ["a b"])
    model = new_model(hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=LENGTH))
    tf_xopt.optimize_model(model, jit_compile=False)
    texts = ["ab a b", "b a", "a", "b"]
    report = tf_xopt.explain_model(model, texts, batch_size=2)
    assert report.name == "train_step"
    tf_xopt.optimize_model(model, dump_to=tmp_path).fit(texts, batch_size=2, shuffle=False, verbose=0)
    [path] = tmp_path.glob("*/report.json")
    assert json.loads(path.read_text())["peak_bytes_after"] == report.peak_bytes_after
