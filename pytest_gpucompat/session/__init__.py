"""All that knows pytest: settings, items, markers, fixtures and xdist."""
