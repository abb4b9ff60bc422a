name: kvconform
description: Gate a vLLM or LMCache release on your workload's prefix-cache hits, on a CPU runner.

inputs:
  vllm:
    description: The vLLM release to gate.
    required: true
  old-vllm:
    description: The vLLM release in production. With it, both run, and the verdict says what the upgrade costs.
    default: ""
  old-lmcache:
    description: The LMCache release in production, if it has one.
    default: ""
  policy:
    description: With old-vllm or baseline, a policy file. With old-vllm, the default is policy.yaml among the cases.
    default: ""
  lmcache:
    description: The LMCache release to gate behind it.
    default: ""
  cases:
    description: The folder of case files.
    default: cases
  select:
    description: A pytest -k expression.
    default: ""
  known-deviations:
    description: A list of failures to expect.
    default: ""
  baseline:
    description: In place of old-vllm, a run record to compare with. A blocking change fails the step. If it is the results folder's record.json, the new record is record.new.json.
    default: ""
  accept:
    description: Names of changes to let through, one to a line.
    default: ""
  arguments:
    description: More arguments for kvconform gate or test, one to a line. With old-vllm, the default is none.
    default: --no-skips
  results:
    description: The folder for the run record, the reports and shrunk cases.
    default: kvconform-results
  python-version:
    description: The Python to run on.
    default: "3.12"

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false
    - name: Install kvconform
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/kvconform"
        "$RUNNER_TEMP/kvconform/bin/pip" install -q --no-cache-dir -c "$GITHUB_ACTION_PATH/constraints.txt" "${GITHUB_ACTION_PATH}[offline]"
    # Inputs reach the script as variables, so that nothing in them is run as shell.
    - name: Gate
      shell: bash
      env:
        VLLM: ${{ inputs.vllm }}
        LMCACHE: ${{ inputs.lmcache }}
        OLD_VLLM: ${{ inputs.old-vllm }}
        OLD_LMCACHE: ${{ inputs.old-lmcache }}
        POLICY: ${{ inputs.policy }}
        CASES: ${{ inputs.cases }}
        SELECT: ${{ inputs.select }}
        DEVIATIONS: ${{ inputs.known-deviations }}
        BASELINE: ${{ inputs.baseline }}
        ACCEPT: ${{ inputs.accept }}
        ARGUMENTS: ${{ inputs.arguments }}
        RESULTS: ${{ inputs.results }}
      run: |
        export KVCONFORM_CACHE="$RUNNER_TEMP/kvconform-cache"
        kvconform="$RUNNER_TEMP/kvconform/bin/kvconform"
        mapfile -t arguments < <(sed '/^[[:space:]]*$/d' <<<"$ARGUMENTS")
        mapfile -t accept < <(sed '/^[[:space:]]*$/d; s/^/--accept=/' <<<"$ACCEPT")
        # In a gate, a check that is gone blocks anyway, and a release without an estimate must not.
        if [[ -n $OLD_VLLM && $ARGUMENTS == --no-skips ]]; then arguments=(); fi
        both=("--cases=$CASES" -k "$SELECT" ${DEVIATIONS:+"--known-deviations=$DEVIATIONS"} "${arguments[@]}")
        status=0
        if [[ -n $OLD_VLLM ]]; then
          if [[ -n $BASELINE ]]; then
            echo "kvconform: error: give old-vllm or baseline, and not both" >&2
            exit 2
          fi
          # Bad input leaves the last gate's verdict in the results, and that is not this step's.
          started=$(mktemp "$RUNNER_TEMP/started.XXXXXX")
          "$kvconform" gate "$OLD_VLLM${OLD_LMCACHE:+,$OLD_LMCACHE}" "$VLLM${LMCACHE:+,$LMCACHE}" "--out=$RESULTS" \
            ${POLICY:+"--policy=$POLICY"} "--junitxml=$RESULTS/junit.xml" "${accept[@]}" "${both[@]}" || status=$?
          if [[ ! $started -nt $RESULTS/verdict.md ]]; then cat -- "$RESULTS/verdict.md" >>"$GITHUB_STEP_SUMMARY"; fi
          exit "$status"
        fi
        if [[ -n $BASELINE && ! -f $BASELINE ]]; then
          echo "kvconform: error: the baseline $BASELINE is not a file" >&2
          exit 2
        fi
        record=$RESULTS/record.json
        if [[ $BASELINE -ef $record ]]; then record=$RESULTS/record.new.json; fi
        stale=("$record" "$RESULTS"/{run.md,run.html,compare.md,compare.html,junit.xml})
        for output in "${stale[@]}"; do
          if [[ $BASELINE -ef $output ]]; then
            echo "kvconform: error: the baseline $BASELINE would be overwritten. Give it another name." >&2
            exit 2
          fi
        done
        rm -f -- "${stale[@]}"
        "$kvconform" test "--vllm=$VLLM" ${LMCACHE:+"--lmcache=$LMCACHE"} "--run-record=$record" \
          "--report-html=$RESULTS/run.html" "--report-markdown=$RESULTS/run.md" \
          "--junitxml=$RESULTS/junit.xml" "--artifacts=$RESULTS" "${both[@]}" || status=$?
        if [[ -n $BASELINE && -f $record ]]; then
          "$kvconform" compare "${accept[@]}" ${POLICY:+"--policy=$POLICY"} "--html=$RESULTS/compare.html" \
            "--markdown=$RESULTS/compare.md" -- "$BASELINE" "$record" || status=$?
        fi
        for report in "$RESULTS"/{compare,run}.md; do
          if [[ -f $report ]]; then cat -- "$report" >>"$GITHUB_STEP_SUMMARY"; fi
        done
        exit "$status"
