"""A program written for 0.1. Run under 0.1 against a server's URL, it prints the writes it made.

That output is `resources-0.1.jsonl`.
"""

import json
import sys

import anyio

import memorylayer_client as ml

CONTENT = {
    "prompt_note": {"title": "Tone", "content": "Be brief"},
    "memory": {"content": "Deploys are on Fridays", "type": "semantic"},
    "agent_specification": {"name": "Scout", "description": "Looks", "instructions": "Look"},
    "skill": {"description": "Deploys"},
}
TEXTS = ["Likes tea", "Likes tea. Dislikes coffee.", "Changed their mind"]


def creation(kind, key="thing"):
    content = CONTENT[kind] | {"metadata": {"by": "0.1"}}
    return ml.Edit(
        action="create", resource_kind=kind, resource_key=key, reason="Why", content=content
    )


async def remember(make):
    recaller = make(ml.Recaller)
    return [await recaller.remember(text, tags=["a"], metadata={"n": 1}) for text in TEXTS]


async def refine(make):
    """Create, replace, undo and delete one resource of each kind, and record all that."""
    editor, results = make(ml.RefinementResourceEditor), []
    for kind in CONTENT:
        made = await editor.apply(f"create {kind}", creation(kind))
        replace = ml.Edit(
            action="replace",
            resource_kind=kind,
            resource_key="thing",
            resource_id=made.after.resource_id,
            expected_etag=made.after.etag,
            content=CONTENT[kind] | {"metadata": {"by": "someone"}},
            reason="Why",
        )
        changed = await editor.apply(f"replace-{kind}", replace)
        undone = await editor.apply(f"undo-{kind}", changed.reverse("Worse"))
        spare = await editor.apply(f"create-spare-{kind}", creation(kind, "spare"))
        deleted = await editor.apply(f"delete-{kind}", spare.reverse("Not needed"))
        results += [made, changed, undone, spare, deleted]
        for name, steps in [("applied", [made, changed]), ("undone", [undone, deleted])]:
            step = ml.Refinement(
                key=f"{kind}/{name}",
                refinement_id=kind,
                phase="application",
                outcome="applied",
                trigger="feedback",
                summary="A change",
                rationale="Users asked",
                expected_outcome="Better",
                evidence=[ml.Evidence(kind="message", reference="m1", description="Said so")],
                edits=[mutation.edit for mutation in steps],
            )
            results.append(await make(ml.RefinementRecordStore).append(step.key, step))
    return results


async def main(url):
    class Recording:
        async def send(self, request):
            response = await transport.send(request)
            if request.method != "GET" and not request.path.endswith("/recall"):
                reply = json.loads(response.body or "{}")
                made = next((value for value in reply.values() if type(value) is dict), {})
                sent = [request.method, request.path, dict(request.headers), request.body.decode()]
                print(json.dumps([*sent, {name: made.get(name) for name in ("id", "etag")}]))
            return response

    def make(kind):
        return kind(Recording(), workspace="old")

    async with ml.HttpTransport(url) as transport:
        # After three rounds of this, 0.1 stored the text under a random key.
        for _ in range(3):
            await make(ml.Recaller).forget((await remember(make))[-1].id)
        await remember(make)
        await refine(make)


if __name__ == "__main__":
    anyio.run(main, sys.argv[1])
