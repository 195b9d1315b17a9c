"""macft deletes or replaces only what macft wrote, and never an input of the same command.

Every command's output goes through this package. `records` says which files are macft's. `outputs` puts a file or an
export in place, `run_outputs` deals with a run's folder, and `replacement` serves `train --overwrite`.
"""
