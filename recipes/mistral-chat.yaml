# Mistral-7B at 4 bits, on ShareGPT or OpenAI conversations with long system prompts.
#   macft train mistral-chat data.train=conversations.json
# If the Hub asks for it, accept the model's terms there and run `hf auth login`.
# A system prompt that the conversations in a micro-batch share is computed only once.
model: mistralai/Mistral-7B-Instruct-v0.3
task: sft
quantize: 4
data:
  max_length: 8192
train:
  epochs: 2
  learning_rate: 1e-4
