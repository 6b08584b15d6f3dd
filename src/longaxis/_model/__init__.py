"""The saved model: transform, monitor, save and export."""
