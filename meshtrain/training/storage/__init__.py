"""All that touches a run's folder."""
