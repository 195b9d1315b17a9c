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
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  apple-silicon:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Train as a Mac owner does, on Metal and with no torch
        run: |
          pip install .
          macft doctor --check
          macft train quickstart machine.backend=mlx machine.device=gpu
      - name: Run the self-check, and compare with mlx-lm
        run: python -m benchmarks.this_machine | tee -a "$GITHUB_STEP_SUMMARY"
        shell: bash
      # A hosted runner's MPS may be there and not work. macft then passes over it, and so do the tests.
      - name: Test, on every device that works on the runner
        run: |
          pip install -e ".[dev]"
          python -m pytest -n 2 --slow
