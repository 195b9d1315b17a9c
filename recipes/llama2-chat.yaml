# Llama-2-7B at 4 bits, on your chats.
#   macft train llama2-chat data.train=chats.jsonl
# The model is gated: ask for access at https://huggingface.co/meta-llama/Llama-2-7b-hf, then run `hf auth login`.
model: meta-llama/Llama-2-7b-hf
task: sft
quantize: 4
train:
  epochs: 2
