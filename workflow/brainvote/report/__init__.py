"""The HTML report: its figures, sections and templates."""
