"""From settings to a run that is ready on its devices."""
