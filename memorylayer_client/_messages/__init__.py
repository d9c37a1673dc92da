"""The messages and parts of the messaging spec, and their JSON. Nothing here does I/O."""
