"""What runs in a process of its own: in the other Python that `--python` names, and the probe of a node's health."""
