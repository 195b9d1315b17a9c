# A small chat model learns to answer as a ship's captain, in about a minute on any machine.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/captain.jsonl  # 64 model-written questions and answers
  valid: 0.1
train:
  epochs: 4
  learning_rate: 1e-3
