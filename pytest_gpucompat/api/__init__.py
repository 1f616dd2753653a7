"""What a check is written with: `check` to declare it, and the `Run` that it is given."""
