# Llama-2-7B at 4 bits, as a classifier of long texts.
#   macft train llama2-classify data.train=documents.csv
# The model is gated: ask for access at https://huggingface.co/meta-llama/Llama-2-7b-hf, then run `hf auth login`.
# Texts are truncated to the model's context of 4,096 tokens, and macft says how many were.
model: meta-llama/Llama-2-7b-hf
task: classify
quantize: 4
train:
  epochs: 3
  class_weights: balanced
