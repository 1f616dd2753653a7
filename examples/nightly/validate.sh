#!/bin/sh
# Run inside the container under test: validate.sh FOLDER [PYTEST ARGUMENTS...]
# FOLDER must outlive the container. A night that regresses keeps the baseline and writes baseline.latest.json.
set -eu
folder=$1
shift
exec python -m pytest -p no:cacheprovider --gpucompat-only --gpucompat-device=cuda --gpucompat-level=full \
  --gpucompat-baseline="$folder/baseline.json" --gpucompat-report="$folder/baseline.json" \
  --gpucompat-report="$folder/report.md" --gpucompat-report="$folder/report.html" "$@"
