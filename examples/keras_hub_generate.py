"""GPT-2 continues two prompts of 1,000 tokens within a memory limit. docs/keras.md says what to install."""

import argparse
from pydoc_data.topics import topics  # Python's own manual, as some long prose

import keras_hub

import tf_xopt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--preset", default="hf://openai-community/gpt2")
parser.add_argument("--memory_limit", default="600MB")
arguments = parser.parse_args()

model = keras_hub.models.CausalLM.from_preset(arguments.preset)
model.compile(sampler="greedy")
tf_xopt.optimize_model(model, memory_limit=arguments.memory_limit)

tokenizer = model.preprocessor.tokenizer
texts = [" ".join(topics[name].split()) for name in ("types", "execmodel")]
prompts = [tokenizer.detokenize(tokenizer(text)[:1000]) for text in texts]
for prompt, rest in zip(prompts, model.generate(prompts, max_length=1024, strip_prompt=True)):
    print(f"...{prompt[-60:]}[{rest}]")
