"""The built-in checks: one public module for each family or library.

pytest's own process imports these modules to list the checks, so torch is imported inside the functions.
"""
