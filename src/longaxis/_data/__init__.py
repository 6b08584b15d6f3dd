"""From a user's input to a standardized matrix: the input registry, row sources and moments."""
