"""Scores, tests, intervals and feature importance of held-out predictions."""
