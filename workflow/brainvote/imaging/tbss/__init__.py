"""Tract-based spatial statistics (TBSS): from diffusion scans to values on an FA skeleton."""
