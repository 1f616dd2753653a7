"""Child processes: one way to start, watch and end them, and on top of that the engine that runs checks in them.

Every user of a child process builds on the same files:

- `child_process`: the process itself.
- `channel`: its messages and requests.
- `deadline`: time limits, and the loop that waits.
- `stacks`: where it is stuck.
- `descendants` and `workspace`: the temporary folder and the cleaner, so that nothing outlives a run.

`engine` runs checks. It groups `jobs` into a `batch` for each worker, which a `fork_server` starts.
The modules in `child` run in those children.
"""
