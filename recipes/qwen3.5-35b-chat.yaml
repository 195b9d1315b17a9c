# Qwen3.5-35B-A3B on a 16 GB Mac, with its layers streamed from disk.
#   macft plan qwen3.5-35b-chat data.train=chats.jsonl    # estimates the time
#   macft train qwen3.5-35b-chat data.train=chats.jsonl
model: mlx-community/Qwen3.5-35B-A3B-4bit
task: sft
data:
  max_length: 2048
train:
  epochs: 2
  # Each step reads every expert from disk, but each token uses only a few.
  # A larger batch gives the device enough work to do while it reads.
  batch_size: 16
