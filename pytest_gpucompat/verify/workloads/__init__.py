"""Record one training step's calls in a file, and replay them as checks on any stack.

- `recording`: turn the events of a verified program into a workload, without anything private, and write it
- `workload`: a workload as a value, with its collectives and each call's share of the step
- `reading` and `schema.json`: the file. Every later release must read what an earlier one wrote.
- `child/`: what the checks of run/workloads.py do in their own process. Only this part imports torch.
"""
