"""Hold compiled code to eager code. All of this imports torch, and none of it patches torch.

A region of `torch.compile` is compared with up to three references, each of which sees faults that the others miss:

- `inductor_graphs`: the graphs that Inductor made code from. Their saved tensors are intermediates, which are judged
  one by one, so a small fault is seen in a large model.
- `dynamo_graphs`: the graph that Dynamo captured. It shows the faults of AOTAutograd and of the decompositions too.
- A graph captured afresh, after a Python value has changed. It shows a stale guard, and is made in
  `child/instruments/compiled/stale_guards`.
"""
