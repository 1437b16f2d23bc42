"""The input check, the study overview and the provenance of a run."""
