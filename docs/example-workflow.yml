# Copy to .github/workflows/, and name the repository that you keep kvconform in.
name: Prefix caching
on:
  pull_request:
    paths: [requirements.txt, "cases/**"]

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest # a first install needs 12 GB of free disk
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - id: pin
        run: echo "vllm=$(sed -n 's/^vllm==\([0-9a-z.]*\).*/\1/p' requirements.txt)" >>"$GITHUB_OUTPUT"
      - uses: your-org/kvconform@main
        with:
          vllm: ${{ steps.pin.outputs.vllm }}
          known-deviations: cases/known-deviations.yaml
          baseline: cases/baseline.json # the record.json of the release in production
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: kvconform
          path: kvconform-results
