"""What each backend programs into the OS, on each system."""
