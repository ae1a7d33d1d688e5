"""What machines have: their vectors, caches and limits, and their instructions."""
