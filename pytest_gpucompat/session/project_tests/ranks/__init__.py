"""In pytest's process: the child pytests that run a marked test, alone or as ranks."""
