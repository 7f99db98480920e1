"""Leases, settings and peers, and the rules between them. Nothing here does I/O."""
