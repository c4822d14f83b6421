"""The run's report page."""
