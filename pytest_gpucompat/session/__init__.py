"""All that knows pytest: settings, items, markers, fixtures and xdist. Only `child/` runs in a process of ours."""
