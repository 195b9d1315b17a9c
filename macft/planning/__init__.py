"""The planner: it predicts a run's peak memory and duration from shapes, and picks the fastest settings that fit."""
