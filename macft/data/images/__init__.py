"""Reads the images of rows and prompts, and prepares them for a model.

- `reader` resolves whatever names an image, such as a path or a data URL, to a record.
- `files` gives an image file's bytes, wherever they lie, and `decoding` turns those into upright RGB pixels.
- `processor` knows each family's preprocessing, and the placeholder tokens that stand for an image.
- `record` is all that the code which computes with images needs, and `stored` saves records with a run.
"""
