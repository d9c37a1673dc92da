"""The places at which another request can cut into a write. `hook/` carries them out."""


def undone(statement):
    """The whole write is rolled back, just before its commit."""
    return [(statement, "wait"), ("COMMIT", "roll back")]


def uncommitted(statement):
    """The write shows to every read, as it does just before its commit."""
    return [(statement, "wait"), ("COMMIT", "skip")]


def tears(kind):
    """Each way to break up a write of a memory's or a skill's head, revision and key."""
    revision, key = f"INSERT INTO {kind}_revisions", f"INSERT INTO {kind}_operations"
    return {
        "head lost": [(revision, "roll back")],
        "only the key kept": [(key, "roll back")],
        "all lost": undone(key),
        "only the head kept": [(revision, "commit"), *undone(key)],
        "only the key lost": [(key, "commit"), ("COMMIT", "roll back")],
    }


TEARS = list(tears("memory"))
HEAD_LOST = tears("memory")["head lost"]
