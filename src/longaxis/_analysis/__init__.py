"""The `analyze` workflow: from a table to a summary, result tables, charts and a report."""
