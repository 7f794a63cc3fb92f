name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  nox:
    name: ${{ matrix.session }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        session:
          - tests
          - lint
          - workflows
          - mutants -- --shard 1/2
          - mutants -- --shard 2/2
          - conformance -- --report report
          - conformance -- --report report --vllm 0.35.0
          - conformance -- --report report --vllm 0.34.0
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.session == 'workflows'
      - run: pip install 'nox[uv]' && nox -s ${{ matrix.session }}
      - if: ${{ !cancelled() && hashFiles('report/summary.md') }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && hashFiles('report/summary.md') }}
        with:
          name: report-${{ strategy.job-index }}
          path: report
