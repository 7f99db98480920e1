"""What the host's firewall would do with a packet, read from its rules. Nothing is sent."""
