# A small chat model learns from rewards (GRPO) to answer briefly and correctly, in a few minutes on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: grpo
reward: [f1, exact]  # f1 gives partial credit, so there is something to learn from the first step
data:
  train: data/neighbours.csv  # 240 questions, made from model-written patterns
  valid: 0.2
train:
  steps: 24
  batch_size: 4
  max_new_tokens: 16
  learning_rate: 3e-4
  eval_every: 8
