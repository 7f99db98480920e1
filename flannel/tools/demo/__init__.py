"""`pyflannel demo`: a three-node cluster in throwaway namespaces."""
