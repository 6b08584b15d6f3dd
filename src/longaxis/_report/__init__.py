"""Primitives that the workflows share: charts, text documents and message catalogs."""
