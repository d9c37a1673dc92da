"""What the stand-in's servers load. This runs in their processes, not in the tests'."""
