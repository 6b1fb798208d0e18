name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {system: ubuntu-latest, python: "3.11"}
          - {system: macos-latest, python: "3.12"}
          - {system: windows-latest, python: "3.13"}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    env:
      UV_SYSTEM_PYTHON: "1"
      # For the files that the tests write. tests/systems turns it off for fedsim itself.
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install
        run: |
          python -m pip install -c constraints.txt uv
          python -m uv pip install --torch-backend cpu -c constraints.txt -e '.[dev]'
      - name: Types, for this system
        run: python -m mypy
      # With CI set, a test would fail for want of the reference data, which is not public.
      - name: Quick tests
        if: ${{ !cancelled() }}
        run: CI='' python -m pytest --numprocesses 2 --dist loadfile
      - name: Whole journeys
        if: ${{ !cancelled() }}
        run: CI='' python -m pytest -m slow tests/systems tests/test_packaging.py

  image:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: docker compose build
      - run: docker run --rm fedsim-image fedsim run --preset quick
