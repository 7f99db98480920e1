"""flanneld itself: its life cycle, its loop, its flags and what it reports."""
