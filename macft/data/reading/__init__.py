"""Reads rows from files, and recognises what the rows hold.

`sources` resolves `data.train` to files and tables. `readers` hands each file to the reader of its format:
`json_files`, `tables` with `headers`, `columnar` or `text_files`. Each yields the `Row`s of `rows`.

`shapes` then recognises what the rows are, by the usual names in `columns`, and `by_file` does so for each file.
`labels` parses a classifier's labels, and `unsupported` refuses data for tasks that macft does not have.
"""
