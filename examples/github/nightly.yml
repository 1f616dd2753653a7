name: Nightly container validation
on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

jobs:
  validate:
    runs-on: [self-hosted, linux]
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/cache@v4
        with:
          path: reports/baseline.json
          key: gpucompat-${{ github.run_id }}
          restore-keys: gpucompat-
      - run: docker build --pull -t candidate .
      # The script passes --gpucompat-device=cuda.
      - run: >-
          mkdir -p reports &&
          docker run --rm --gpus all --shm-size=2g --user "$(id -u)" -v "$PWD/reports:/reports" candidate
          /opt/pytest-gpucompat/examples/nightly/validate.sh /reports
      - if: always()
        run: cat reports/report.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gpucompat
          path: reports
