"""What is done with a finished report: reading, merging, comparing, and writing it in each format."""
