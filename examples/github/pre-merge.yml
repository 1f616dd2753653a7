name: GPU tests
on: pull_request

jobs:
  gpu:
    runs-on: [self-hosted, linux]
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - run: pip install -r requirements.txt ./third_party/pytest-gpucompat
      - run: >-
          pytest --gpucompat --gpucompat-device=cuda -x -n 2 --gpucompat-gpu-per-worker
          --gpucompat-report=gpucompat.md --junitxml=junit.xml
      - if: always()
        run: cat gpucompat.md >> "$GITHUB_STEP_SUMMARY"
