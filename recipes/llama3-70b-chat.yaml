# Llama-3.1-70B on a 16 GB Mac, with its layers streamed from disk.
#   macft plan llama3-70b-chat data.train=chats.jsonl    # estimates the time
#   macft train llama3-70b-chat data.train=chats.jsonl
model: mlx-community/Meta-Llama-3.1-70B-Instruct-4bit
task: sft
data:
  max_length: 2048
lora:
  rank: 8
  alpha: 16
train:
  epochs: 1
