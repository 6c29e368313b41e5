"""The HTML report, figures and CSV files."""
