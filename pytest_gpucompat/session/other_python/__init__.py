"""Checking another Python's environment: pytest stays here, and all that looks at the stack runs over there."""
