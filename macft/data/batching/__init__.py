"""Turns examples into micro-batches, on the host and in NumPy.

- `prefix_levels` walks the prefix tree of a whole data set, and `prefix_groups` finds in it the examples that gain
  from being in one step.
- `order` chooses the examples of each optimizer step, from the `bundles` that those groups are cut into. `ranks`
  chooses those of each rank.
- `batches` splits a step into micro-batches, and builds the arrays of each.
- `prefix_tree` lays out a micro-batch's tokens so that a shared prefix is computed once.
- `layouts` tells attention where each sequence lies among those tokens.
- `padding` rounds sizes up, so that a device meets few distinct shapes.
- `hashing` hashes prefixes, for dropout and for `prefix_levels`.
- `objectives` defines the losses that a micro-batch can carry.

A micro-batch stores each distinct token once, in a flat list. A slot is a place in a sequence as attention sees it, so
a shared token fills a slot in each of its sequences. A loss position is a token whose output the loss reads.
"""
