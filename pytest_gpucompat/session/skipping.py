"""Skips that pytest's summary shows at the test, in the process that runs it."""

from __future__ import annotations

import pytest


def skip_at_the_test(reason: str) -> BaseException:
    skip = pytest.skip.Exception(reason)
    # pytest has no public way. Should it drop this one, the summary points into the plugin and nothing else changes.
    skip._use_item_location = True
    return skip
