"""The `gpucompat` command. Each of its commands is a module here, and commands.py lists them."""

from .commands import main

__all__ = ["main"]
