# Copy to .github/workflows/, and name the repository that you keep kvconform in.
name: Prefix caching
on:
  pull_request:
    paths: [requirements.txt, "cases/**"]

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2 # the pull request merged, and the commit that it is merged into
      - id: pins
        name: Read the pins from both commits
        run: |
          pin() { # as in vllm==0.35.0, or vllm[audio] == 0.35.0 ; marker
            git show "$1:requirements.txt" | tr -d '\357\273\277' |
              sed -nE "s/^\s*$2\s*(\[[^]]*\])?\s*==\s*([0-9][0-9a-z.]*).*/\2/Ip" | tail -n 1
          }
          for side in old:HEAD^1 new:HEAD; do
            vllm=$(pin "${side#*:}" vllm)
            echo "${side%:*}-vllm=${vllm:?requirements.txt has no vllm==VERSION}"
            echo "${side%:*}-lmcache=$(pin "${side#*:}" lmcache)"
          done >>"$GITHUB_OUTPUT"
      - uses: your-org/kvconform@main
        with:
          old-vllm: ${{ steps.pins.outputs.old-vllm }}
          old-lmcache: ${{ steps.pins.outputs.old-lmcache }}
          vllm: ${{ steps.pins.outputs.new-vllm }}
          lmcache: ${{ steps.pins.outputs.new-lmcache }}
          known-deviations: cases/known-deviations.yaml
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: kvconform
          path: kvconform-results
