site_name: kvconform
strict: true
theme: {name: readthedocs, highlightjs: false}
exclude_docs: "*.py*"
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - Home: README.md
  - tutorial.md
  - Guides:
      - guides/gate-an-upgrade.md
      - guides/ci.md
      - guides/your-deployment.md
      - guides/your-logs.md
      - guides/low-hit-rate.md
      - guides/size-a-cache.md
      - guides/datasets.md
      - guides/write-cases.md
      - guides/run-the-checks.md
      - guides/own-checks.md
      - guides/troubleshooting.md
  - Concepts:
      - concepts/overview.md
      - concepts/validation.md
      - concepts/regressions.md
      - concepts/boundaries.md
      - concepts/load.md
      - concepts/routers.md
      - concepts/models.md
      - concepts/kv-connectors.md
      - concepts/ranks-events-adapters.md
      - concepts/cache-models.md
  - Reference:
      - reference/commands.md
      - reference/keys.md
      - reference/checks.md
      - reference/traces.md
      - reference/shell.md
      - reference/formats.md
      - reference/python-api.md
      - reference/releases.md
      - reference/benchmarks.md
      - reference/protocol.md
