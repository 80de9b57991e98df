name: CI

on:
  push:
    branches: [main]
  pull_request:

env:
  # A skip fails, unless the test needs a GPU or the data directory, which is not in the repository.
  TEMPSCALE_NO_SKIPS: cpu

jobs:
  check:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.15", command: make lint }
          - { python: "3.15", command: make test }
          - { python: "3.15", command: make test-fake-cuda }
          - { python: "3.15", command: bash .ci/bare-install }
          - { python: "3.12", command: make test-gpu-stack }
    steps:
      - uses: actions/checkout@v5
        with: { fetch-depth: 0 }
      - uses: actions/setup-python@v6
        with: { python-version: "${{ matrix.python }}" }
      - run: ${{ matrix.command }}
      - name: List the tests that need the data directory
        if: matrix.command == 'make test'
        run: |
          {
            echo "### Not run: these tests need TEMPSCALE_DATA"
            .venv/bin/python -m pytest --collect-only -q -m data | grep :: | cut -d[ -f1 | uniq | sed 's/^/- /'
          } | tee -a "$GITHUB_STEP_SUMMARY"
