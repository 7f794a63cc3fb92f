# Needs a self-hosted runner with the label `gpu`. Pull requests never run on it.
name: GPU

on:
  push:
    tags: ["v*"]
  schedule:
    - cron: "47 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

# Timings need the machine to themselves.
concurrency: gpu

jobs:
  release:
    runs-on: ubuntu-24.04
    outputs:
      vllm: ${{ steps.vllm.outputs.version }}
      due: ${{ github.event_name != 'schedule' || steps.seen.outputs.cache-hit != 'true' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: The pinned vLLM for a tag, and otherwise the newest
        id: vllm
        run: |
          if [ "$GITHUB_REF_TYPE" = tag ]; then
            cp constraints.txt pins.txt
          else
            pip install uv && echo vllm | uv pip compile --no-deps - > pins.txt
          fi
          sed -n 's/^vllm==/version=/p' pins.txt >> "$GITHUB_OUTPUT"
      - name: Whether that release has had its run
        id: seen
        uses: actions/cache/restore@v4
        with:
          key: gpu-vllm-${{ steps.vllm.outputs.version }}
          path: results/conformance/summary.md
          lookup-only: true

  gpu:
    needs: release
    if: needs.release.outputs.due == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 180
    env:
      VLLM: ${{ needs.release.outputs.vllm }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install 'nox[uv]'
      # With --device, a runner whose GPU has gone fails, and does not pass on its CPU.
      - name: Conformance, with every case moved to one GPU if there is no second
        run: |
          sizes=()
          [ "$(nvidia-smi --list-gpus | wc -l)" -gt 1 ] || sizes=(--tp 1)
          nox -s conformance -- --vllm "$VLLM" --device cuda "${sizes[@]}" --report results/conformance
      - name: Benchmarks, against the history that stays on the runner
        run: |
          history="$HOME/brevitas-vllm-history"
          if [ -d "$history" ]; then
            nox -s benchmarks -- --vllm "$VLLM" --history "$history" --save --compare
          else
            nox -s benchmarks -- --vllm "$VLLM" --history "$history" --save
          fi
          cp -r "$history" results/history
      - if: ${{ !cancelled() && hashFiles('results/conformance/summary.md') }}
        run: cat results/conformance/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Note that this release has had its run
        uses: actions/cache/save@v4
        if: ${{ !cancelled() && hashFiles('results/conformance/summary.md') }}
        with:
          key: gpu-vllm-${{ env.VLLM }}
          path: results/conformance/summary.md
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gpu
          path: results
