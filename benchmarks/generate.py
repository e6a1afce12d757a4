"""KerasHub's `generate`, stock and within limits: time, growth of the resident set, and whether tokens agree.

TF_ENABLE_ONEDNN_OPTS=0 python -m benchmarks.generate
"""

import argparse
import time
from pydoc_data.topics import topics

import keras_hub

import tf_xopt
from benchmarks.resident import watch


def measure(name, model, prompts, want=None):
    def generate():
        return model.generate(prompts, max_length=1024)

    start = time.perf_counter()
    texts = generate()
    first = time.perf_counter() - start
    seconds, growth = watch(generate)
    agreement = "" if want is None else "the same tokens" if texts == want else "OTHER TOKENS"
    print(f"{name:34} {first:7.1f} s {seconds:7.1f} s {growth / 1e6:6.0f} MB  {agreement}", flush=True)
    return texts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="hf://openai-community/gpt2")
    model = keras_hub.models.CausalLM.from_preset(parser.parse_args().preset)
    tokenizer = model.preprocessor.tokenizer
    texts = [" ".join(topics[name].split()) for name in ("types", "execmodel")]
    prompts = [tokenizer.detokenize(tokenizer(text)[:1000]) for text in texts]
    back_ends, stock = {True: "XLA", False: "executor"}, {}
    print(f"{'':34} {'first':>9} {'second':>9} {'memory':>9}")
    for jit, name in back_ends.items():
        model.compile(sampler="greedy", jit_compile=jit)
        stock[jit] = measure(f"stock, {name}", model, prompts)
    for jit, name in back_ends.items():
        try:
            tf_xopt.optimize_model(model, memory_limit="1MB", jit_compile=jit).generate(prompts, 1024)
        except tf_xopt.MemoryLimitError as refusal:
            tf_xopt.optimize_model(model, memory_limit=(limit := refusal.smallest_limit))
            measure(f"tf_xopt, {name}, within {limit / 1e6:.0f} MB", model, prompts, stock[jit])


if __name__ == "__main__":
    main()
