"""From registered checks to report rows: select, run, judge."""
