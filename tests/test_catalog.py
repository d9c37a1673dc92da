import anyio
import pytest

from memorylayer_client import Authority, CatalogProvider, Store, UnknownRouteError
from memorylayer_client._resources import catalog as _catalog
from tests.support import Scripted, Via, reply

pytestmark = pytest.mark.anyio


def post(raw, path, **body):
    return next(iter(raw.post(path, json=body).raise_for_status().json().values()))


@pytest.fixture
def skill(raw):
    """Makes skills, and takes the global ones away again."""

    def create(name, **fields):
        made.append(post(raw, "/v1/skills", name=name, **{"description": "d", **fields}))
        return made[-1]

    made = []
    yield create
    for one in made:
        if one["workspace_id"] == "_global":
            raw.delete(f"/v1/skills/{one['id']}", params={"workspace_id": "_global"})


@pytest.mark.parametrize("page_size", [100, 500])
async def test_shadowing_holds_across_pages_of_skills(
    make, raw, skill, workspace, page_size, monkeypatch
):
    monkeypatch.setattr(_catalog, "MAX_PAGE", page_size)
    await make(Store, workspace="_global").ensure_workspace()
    skill(f"{workspace}-shadowed", body="ours")
    off = skill(f"{workspace}-off")
    raw.put(f"/v1/skills/{off['id']}", json={"enabled": False}).raise_for_status()
    names = [skill(f"s{n:03}")["name"] for n in range(128)]
    for name in ("shadowed", "off", "inherited"):
        skill(f"{workspace}-{name}", body="global", workspace_id="_global")
    skills = (await make(CatalogProvider).load()).skills
    assert [one.name for one in skills] == [
        *names,
        f"{workspace}-inherited",
        f"{workspace}-shadowed",
    ]
    assert [one.body for one in skills[-2:]] == ["global", "ours"]


async def test_a_users_own_entry_wins_and_is_hidden_from_others(make, skill):
    skill("lint", body="shared")
    skill("lint", body="alice's", user_id="alice")
    skill("private", user_id="alice")
    provider = make(CatalogProvider)
    for user, bodies in [(None, ["shared"]), ("bob", ["shared"]), ("alice", ["alice's", ""])]:
        authority = user and Authority(grant_id="g", subject_id=user)
        assert [
            one.body for one in (await provider.using(authority=authority).load()).skills
        ] == bodies


async def test_allowed_tools_keep_their_arguments_whole(make, skill):
    skill("git", allowed_tools="Bash(git add:*), Read  Bash(echo (a, b)),Grep")
    [loaded] = (await make(CatalogProvider).load()).skills
    assert loaded.allowed_tools == ("Bash(git add:*)", "Read", "Bash(echo (a, b))", "Grep")


async def test_mcp_servers_have_real_secrets_that_no_repr_shows(make, raw):
    path, secret = "/v1/mcp-servers", "hunter2"
    post(raw, path, name="web", transport="http", url=f"https://x/{secret}", headers={"K": secret})
    post(raw, path, name="db", transport="stdio", command="db", args=[secret], env={"K": secret})
    post(raw, path, name="off", transport="stdio", command="off", enabled=False)
    catalog = await make(CatalogProvider).load()
    local, remote = catalog.mcp_servers
    assert local.env == dict(remote.headers) == {"K": secret}
    assert (local.command, local.args, remote.url) == ("db", (secret,), f"https://x/{secret}")
    assert secret not in repr([catalog, local.env, remote.headers])


async def test_the_revision_changes_exactly_when_the_catalog_does(make, raw, skill):
    async def note():
        revisions.append((await make(CatalogProvider).load()).revision)

    revisions = []
    await note()
    made = skill("a")
    await note()
    server = post(raw, "/v1/mcp-servers", name="db", transport="stdio", command="db")
    await note()
    raw.put(f"/v1/mcp-servers/{server['id']}", json={"env": {"K": "v"}}).raise_for_status()
    await note()
    raw.put(f"/v1/skills/{made['id']}", json={"body": "new"}).raise_for_status()
    await note()
    await note()
    assert len(set(revisions)) == 5
    assert revisions[-1] == revisions[-2]


async def test_both_lists_are_fetched_at_once(make, transport):
    async def send(request):
        arrived.append(request.path)
        while len(arrived) < 2:
            await anyio.sleep(0.01)
        return await transport.send(request)

    arrived = []
    with anyio.fail_after(30):
        await make(CatalogProvider, Via(send)).load()
    assert sorted(arrived) == ["/v1/mcp-servers", "/v1/skills"]


async def test_a_missing_route_is_an_error_and_not_an_empty_catalog(make):
    with pytest.raises(UnknownRouteError):
        await make(CatalogProvider, Scripted(reply(404, {"detail": "Not Found"}))).load()
