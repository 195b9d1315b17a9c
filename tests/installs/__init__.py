"""macft as its users install it: on a simulated Mac with no torch, or with torch and no MLX.

    PYTHONPATH=tests python -m installs mac train quickstart

Nothing here imports the other tests, so it also runs in an environment that has only the built wheel.
"""
