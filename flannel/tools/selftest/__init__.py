"""The assumptions that the simulator embodies, as checks to run against any HNS."""
