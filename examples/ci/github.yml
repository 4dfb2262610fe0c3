# Copy to .github/workflows/. The runners have your Paddle build and paddle-parity installed,
# and the repository has the settings and known failures of docs/vendor/gate.md.
name: parity
on: [push, pull_request]

jobs:
  shard:
    runs-on: [self-hosted, mydev]
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    env:
      SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v4
      - run: parity run --parity-shard "$SHARD/2" --parity-report "shard-$SHARD" --junitxml "shard-$SHARD/junit.xml"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shard-${{ matrix.shard }}
          path: shard-${{ matrix.shard }}

  gate:
    needs: shard
    if: always() # so that a missing shard is an error, and not a skipped job
    runs-on: [self-hosted, mydev]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
      - run: parity merge shard-* -o report
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: report
