"""Making and checking a node's net-conf.json and conflist."""
