"""Pure functions from a sample of cells to a schema: layout, column roles and plausibility."""
