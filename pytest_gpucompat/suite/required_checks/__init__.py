"""The checks behind `gpucompat::require-...` rows."""
