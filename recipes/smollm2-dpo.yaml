# Preference tuning (DPO) of a small chat model, on pairs of a chosen and a rejected answer.
#   macft train smollm2-dpo data.train=pairs.jsonl
# To continue from a supervised run, add lora.init=runs/NAME.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: dpo
data:
  max_length: 1024
train:
  epochs: 1
  beta: 0.1
