"""The benchmarks of speed.py, in one module for each topic."""
