"""Final models: their training, their model file and their use on new subjects."""
