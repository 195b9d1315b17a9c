name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
        env:
          PYTEST_ADDOPTS: --slow

  oldest-versions:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y libopenblas0-pthread
      - run: pip install -e ".[dev]" -c .ci/oldest.txt
      - run: python -m pytest -n auto

  apple-silicon:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Train as a Mac owner does, on Metal and with no torch
        run: |
          pip install .
          macft doctor
          macft train quickstart machine.backend=mlx machine.device=gpu
      - name: Test, on every device that the runner has
        run: |
          pip install -e ".[dev]"
          python -m pytest -n 2 --slow
