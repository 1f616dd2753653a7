"""The words that every other package speaks: findings, causes, rows, reports and errors. It imports none of them."""
