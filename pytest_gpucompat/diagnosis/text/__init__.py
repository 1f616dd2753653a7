"""Finding known error texts in a log or an exception."""
