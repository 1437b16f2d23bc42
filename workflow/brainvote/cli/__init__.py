"""The command-line interface: commands, dataset discovery and simulation."""
