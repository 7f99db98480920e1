"""Hypothesis, with the same examples at every run and no files in the tree."""

import tempfile
from pathlib import Path

from hypothesis import HealthCheck, Phase, configuration, settings

configuration.set_hypothesis_home_dir(Path(tempfile.gettempdir(), "pyflannel-hypothesis"))

repeatable = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # Shrinking a failure takes minutes. Remove this to get a short one.
    suppress_health_check=[HealthCheck.too_slow],
)
