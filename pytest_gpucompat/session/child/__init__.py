"""Runs in a pytest that was started for the project's tests that need a process of their own."""
