"""The checks as pytest items, in the process that runs them."""
