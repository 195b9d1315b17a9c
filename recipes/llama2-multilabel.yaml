# Llama-2-7B at 4 bits, giving each text any number of labels.
#   macft train llama2-multilabel data.train=tickets.jsonl
# The model is gated: ask for access at https://huggingface.co/meta-llama/Llama-2-7b-hf, then run `hf auth login`.
# Labels may be lists of names, 0/1 lists or 0/1 columns. data.labels names the positions of a 0/1 list.
model: meta-llama/Llama-2-7b-hf
task: multilabel
quantize: 4
train:
  epochs: 4
