# A small vision model learns to read price tags as JSON, in a few minutes on a CPU.
model: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: data/tags.csv  # 48 pictures that a script has drawn, and what is on each
  valid: 0.2
  completion_column: [item, price, color]  # together they are the answer, as a JSON object
  image_size: 512  # one tile for each picture
train:
  epochs: 2
  batch_size: 4
  learning_rate: 5e-4
  score: json
  max_new_tokens: 48
