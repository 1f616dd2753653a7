"""Verify some code in this process, and keep what was found."""

import contextlib

from .stack import MATRIX


@contextlib.contextmanager
def verified(**options):
    """Like verify_operators, but it gives the block, whose rows are there afterwards."""
    from pytest_gpucompat.run.verifying import verified_block

    block = verified_block("test", "host", MATRIX, **options)
    block.start()
    try:
        yield block
    finally:
        block.stop(None)
