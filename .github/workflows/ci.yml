name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # tests/released builds with an earlier commit
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: constraints.txt
      # Entries are named by content, so any earlier cache is safe to start from.
      - uses: actions/cache@v4
        with:
          path: .cache/cubinet
          key: cubinet-${{ hashFiles('aot/**', 'loader/**', '**/*.toml', 'constraints.txt') }}
          restore-keys: cubinet-
      - run: bash .ci/run
