"""Hides OpenTelemetry from the tests' servers.

The `[server]` extra does not install it, but the frameworks under test do. A server that finds it
passes every request through one more middleware, which a user's server does not.
"""

raise ModuleNotFoundError("No module named 'opentelemetry'", name="opentelemetry")
