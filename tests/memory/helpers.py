import anyio
import attrs

from memorylayer_client import Authority
from tests.support import Via


async def texts(recaller, query, **options):
    return [hit.content for hit in await recaller.recall(query, **options)]


async def until(condition):
    """Wait for the server's background work."""
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.05)


def known_to_proxy(transport, user):
    """A transport whose user the server sees and the client does not."""
    authority = Authority(grant_id="grant", subject_id=user)
    return Via(lambda request: transport.send(attrs.evolve(request, authority=authority)))


def tables_holding(sql, word):
    """The tables of the server's database in which a word occurs, in any case."""
    names = [name for (name,) in sql("SELECT name FROM sqlite_master WHERE type = 'table'")]
    return {name for name in names if word.lower() in repr(sql(f'SELECT * FROM "{name}"')).lower()}
