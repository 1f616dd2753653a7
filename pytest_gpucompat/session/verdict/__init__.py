"""In the process that talks to the user: the report, its files and the exit code."""
