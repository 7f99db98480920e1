"""Reading the YAML and JSON that people write, and saying where it is wrong."""
