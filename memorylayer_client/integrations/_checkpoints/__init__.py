"""How LangGraph's checkpoints are kept in a thread. `log` has the theory."""
