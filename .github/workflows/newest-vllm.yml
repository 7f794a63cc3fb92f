name: Newest vLLM

on:
  schedule:
    - cron: "17 4 * * *"
  workflow_dispatch:
    inputs:
      vllm:
        description: A version, or the URL of a wheel or a git repository
        default: latest

permissions:
  contents: read

jobs:
  conformance:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      CANDIDATE: ${{ inputs.vllm || 'latest' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install 'nox[uv]' && nox -s conformance -- --report reports/pinned
      - run: nox -s conformance -- --report reports/newest --vllm "$CANDIDATE"
      - if: ${{ !cancelled() && hashFiles('reports/newest/report.json') }}
        run: |
          cat reports/newest/summary.md >> "$GITHUB_STEP_SUMMARY"
          .nox/conformance/bin/brevitas-vllm compare reports/pinned reports/newest
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reports
          path: reports
