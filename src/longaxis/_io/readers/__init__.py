"""One reader for each file format. A reader applies a schema and yields batches of numbers."""
