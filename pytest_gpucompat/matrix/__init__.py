"""What is on this host, and conditions over it. Nothing here imports torch."""
