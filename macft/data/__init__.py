"""The path from a user's files to the arrays that a backend trains on.

`reading` turns files into rows, `chat` turns conversations into tokens, `examples` holds the tokenized data set, and
`batching` turns examples into micro-batches.
"""
