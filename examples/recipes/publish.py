"""Publishes a prompt note, a skill or a specification, and can run on every deploy.

Give it an editor with no user, so that a skill is everyone's. If two deploys race, one may raise
`ConflictError`, and can be run again.
"""

from memorylayer_client import Edit


async def publish(editor, kind, key, content):
    async def apply(action, found, content=None):
        edit = Edit(
            action=action,
            resource_kind=kind,
            resource_key=key,
            resource_id=found and found.resource_id,
            expected_etag=found and found.etag,
            content=content,
            reason="Deploy",
        )
        return (await editor.apply(f"deploy/{key}/{edit.expected_etag}", edit)).after

    found = await editor.get(kind, key)
    if found is None:
        return await apply("create", None, content)
    if found.deleted:
        found = await apply("restore", found)
    return await apply("replace", found, content)
