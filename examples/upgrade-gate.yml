# Copy this into your own repository's .github/workflows. It runs when a pull request changes
# requirements.txt, which pins vLLM with a line `vllm==...`. Before the first run:
# - Set the repository variable BREVITAS_VLLM to the git URL of brevitas-vllm, with @COMMIT.
# - Run the suite on the vLLM that you serve today, with the options below, and commit its
#   report.json as vllm-baseline.json. Replace that file after you have merged an upgrade.
name: May we upgrade vLLM?

on:
  pull_request:
    paths: [requirements.txt, vllm-baseline.json, .github/workflows/upgrade-gate.yml]

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      SOURCE: ${{ vars.BREVITAS_VLLM }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: |
          pip install uv
          uv pip install --system --compile-bytecode -r requirements.txt \
            "brevitas-vllm[conformance] @ git+$SOURCE"
      # Add --checkpoint for each model of your own, with a folder on the runner or a name on Hugging
      # Face. A private model also needs HF_TOKEN in `env`.
      - run: brevitas-vllm conformance -n 2 --report report
      # A run that ends early leaves any earlier report in the folder, and marks it as outdated.
      - if: ${{ !cancelled() && hashFiles('report/report.json') && !hashFiles('report/*.outdated') }}
        run: |
          cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
          brevitas-vllm compare vllm-baseline.json report/report.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && !hashFiles('report/*.outdated') }}
        with:
          name: report
          path: report
