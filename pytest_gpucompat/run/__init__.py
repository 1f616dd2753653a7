"""One run of the checks, with no pytest in it: settings in, rows out, and then a report.

`settings` reads the options, and `environment` is the Python under test. `registry` finds the checks, `plan` makes a
case of each variant, and `selection` chooses among those. `running` takes the cases to their rows, through `placement`,
`runner`, `investigation` and `baseline`. `reporting` makes the report and decides what becomes of the baseline, and
`report_files` writes it.
"""
