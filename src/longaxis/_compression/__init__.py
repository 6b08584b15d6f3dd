"""Find the fewest dimensions that preserve the results of a nearest-neighbor search."""
