"""A node as it is now, for `status`, `doctor` and `ipam`. It needs no daemon."""
