"""Runs in a short-lived child, because a sick driver can hang or crash its caller."""
