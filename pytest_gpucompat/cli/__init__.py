"""The `gpucompat` command."""
