"""The parts of the LangChain middleware. `ledger` has the theory."""
