"""Netfilter: the rules of the node, its pods and its tunnel, and connection tracking."""
