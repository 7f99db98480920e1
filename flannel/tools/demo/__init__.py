"""`pyflannel demo`: a three-node cluster in throwaway namespaces."""

COVERED = ("/run", "/var/lib")  # The demo has its own of each.
