"""Turns examples into micro-batches, on the host and in NumPy.

- `order` chooses the examples of each optimizer step, and of each rank.
- `batches` splits a step into micro-batches, and builds the arrays of each.
- `prefix_tree` lays out a micro-batch's tokens so that a shared prefix is computed once.
- `layouts` tells attention where each sequence lies among those tokens.
- `padding` rounds sizes up, so that a device meets few distinct shapes.
- `objectives` defines the losses that a micro-batch can carry.

A micro-batch stores each distinct token once, in a flat list. A slot is a place in a sequence as attention sees it, so
a shared token fills a slot in each of its sequences. A loss position is a token whose output the loss reads.
"""
