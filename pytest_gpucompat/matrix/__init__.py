"""What is on this host, and conditions over it.

It runs in whichever process asks, and never imports torch or starts CUDA there: a short-lived child does that.
"""
