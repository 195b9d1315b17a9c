# Further tuning of an XLM-R sentiment model that already has a head.
#   macft train xlmr-sentiment data.train=FOLDER    (a folder with train.csv and validation.csv)
# The head is kept if the labels are negative, neutral and positive, or 0, 1 and 2.
# Add machine.device=cpu to stay off the GPU.
model: cardiffnlp/twitter-xlm-roberta-base-sentiment
task: classify
train:
  epochs: 3
  batch_size: 16
  learning_rate: 2e-4
