"""The Snakemake workflow's Python side: paths, the plan, the steps and their runner."""
