"""Pieces of SQL. Names of columns come from the server's code, never from a request."""

THREAD_KEY = "workspace_id = $1 AND id = $2 AND coalesce(user_id, '') = coalesce($3, '')"


def insert(table, columns):
    places = ", ".join(f"${number}" for number in range(1, len(columns) + 1))
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({places})"


def equalities(columns, first):
    """`column = $n` for each, with n counted from `first`."""
    return [f"{column} = ${number}" for number, column in enumerate(columns, first)]
