"""Child processes: start, deadline, kill, collect."""
