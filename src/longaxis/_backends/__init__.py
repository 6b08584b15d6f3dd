"""Where products and factorizations run."""
