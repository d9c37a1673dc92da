"""How the PostgreSQL edition treats memories. This runs in the server's process."""


class Memories:
    """Overrides methods of the server's SQLite backend, where the memories stay."""
