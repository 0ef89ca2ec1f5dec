"""A run's report.html, with its tables and plots."""
