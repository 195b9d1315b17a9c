"""The small surface that a framework must offer, and the choice of framework.

Start at `model_runner.py`. These terms are used throughout this package and the planner:

- A block is one transformer layer. `layers`, `layer_index` and `first_layer` count blocks too.
- The flat list is a micro-batch's distinct tokens, with shared prefixes merged. `family.runs_on_distinct_tokens` says
  that whole blocks run on it, and not on padded rows.
- A vector is all of one block's trained tensors, concatenated. See `parameters.py`.
- A loss position is one whose output is read: by the loss, or in inference by the caller.
- A resident block has its matrices in memory, and a streamed one reads them from disk in each pass.
- A group of micro-batches goes through each block together, so that a streamed block is read once for all of them.
"""
