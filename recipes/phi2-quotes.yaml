# Phi-2 at 4 bits on quotations, to see how words' embeddings move.
#   macft train phi2-quotes data.train=quotes.txt
#   macft compare runs/phi2-quotes --words love,time,wisdom
model: microsoft/phi-2
task: sft
quantize: 4
train:
  epochs: 2
