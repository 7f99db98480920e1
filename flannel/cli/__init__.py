"""The flanneld and pyflannel commands."""
