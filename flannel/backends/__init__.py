"""The tunnel, on each system."""
