"""The planner: it predicts a run's peak memory and duration from shapes, and picks the fastest settings that fit.

Start at `make_plan` in `planner.py`, which turns a `Workload` into a `Plan`. `headroom.py` then spends the memory that
is left over on speed, and `fallback.py` chooses leaner settings if the run is short of memory after all.
"""
