"""The scikit-learn estimators: their conventions around the core."""
