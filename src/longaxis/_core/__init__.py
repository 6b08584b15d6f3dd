"""Fitting, projection and the statistics of a fitted PCA."""
