"""One module for each solver, with the criteria, error bounds and cost model that they share."""
