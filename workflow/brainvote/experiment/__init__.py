"""The `Experiment`: its definition, its two presets, its execution and its combiners."""
