# Checks our assumptions against a real HNS. It has not run yet: see docs/windows.md.
name: HNS selftest

on:
  workflow_dispatch:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  selftest:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2022, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install .
      # On its own first, so that its result is in should the runner lose its link.
      - name: Checks that leave the link alone
        run: pyflannel selftest
      - name: All checks
        if: ${{ !cancelled() }}
        run: pyflannel selftest --yes --record hns.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: hns-${{ matrix.os }}
          path: hns.json
