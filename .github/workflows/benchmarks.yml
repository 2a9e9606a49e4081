name: benchmarks
on: pull_request

permissions:
  contents: read

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make bench-compare BASE=${{ github.event.pull_request.base.sha }}
      - name: Put the report in the summary
        if: ${{ !cancelled() && hashFiles('benchmarks/out/compare.md') != '' }}
        run: cat benchmarks/out/compare.md >> "$GITHUB_STEP_SUMMARY"
