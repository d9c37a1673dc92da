"""What a worker built on the Go package sends, and what it refuses. None of our code is in here.

It follows `pkg/memorylayer` and `pkg/refinement` of scitrera/agent-harness-go, as read.
"""

import json
import re
from datetime import UTC, datetime

from scitrera_messaging_spec.memorylayer import from_memorylayer_message, to_memorylayer_payloads

KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,199}")
OUTCOMES = {
    "proposal": {"proposed", "no_op"},
    "decision": {"approved", "rejected"},
    "application": {"applied", "partially_applied", "failed", "no_op"},
    "rollback": {"rolled_back", "partially_applied", "failed", "no_op"},
}
# For each kind: its route, its envelope, its key's field, and the fields that a replace has.
KINDS = {
    "prompt_note": ("prompt-notes", "note", "key", "title content enabled schema_version metadata"),
    "agent_specification": (
        "agent-specifications",
        "specification",
        "key",
        "name description instructions invocation_guidance model max_turns allowed_tools "
        "denied_tools skills mcp_servers permission_mode exec_policy_hint background enabled "
        "schema_version metadata",
    ),
    "memory": (
        "memories",
        "memory",
        "logical_key",
        "content type subtype tags refinement_metadata pinned",
    ),
    "skill": (
        "skills",
        "skill",
        "name",
        "description version license compatibility allowed_tools body metadata source_mode enabled",
    ),
}
# Go sends the zero value of these when an edit leaves them out.
ALWAYS_SENT = {
    ("memory", "create"): {"pinned": False},
    ("memory", "replace"): {"subtype": None, "pinned": False},
    ("skill", "replace"): {"body": "", "enabled": False},
}


def check_record(record):
    """Go applies this to each record that it appends or reads."""
    assert KEY.fullmatch(record["key"])
    for name in ("refinement_id", "trigger", "summary", "rationale", "expected_outcome"):
        assert record[name].strip()
    assert record["outcome"] in OUTCOMES[record["phase"]]
    assert record["evidence"]
    assert all(
        one["reference"].strip() and one["description"].strip() for one in record["evidence"]
    )
    assert record["edits"] or record["outcome"] == "no_op"
    for edit in record["edits"]:
        assert KEY.fullmatch(edit["resource_key"])
        assert edit["reason"].strip()
        assert edit["action"] != "restore" or record["schema_version"] == 2
    assert record["phase"] != "rollback" or record["rollback_of_record_id"].strip()
    for reference in filter(None, map(record.get, ("task_ref", "approval_ref"))):
        assert reference["system"].strip()
        assert reference["id"].strip()
    return record


def reverse(edit):
    """The edit that Go's rollback plan has for an applied one."""
    actions = {"create": "delete", "replace": "replace", "delete": "restore", "restore": "delete"}
    undo = {name: edit[name] for name in ("resource_kind", "resource_key", "reason")}
    undo |= {"resource_id": edit["after"]["resource_id"], "expected_etag": edit["after"]["etag"]}
    if edit["action"] == "replace":
        undo["content"] = edit["before"]["content"]
    return undo | {"action": actions[edit["action"]]}


class GoWorker:
    def __init__(self, http, workspace):
        self.http, self.workspace = http, workspace

    def call(self, method, path, body=None, *, key=None, etag=None, **query):
        condition = {"If-Match": etag} if etag else {"If-None-Match": "*"}
        headers = {"Idempotency-Key": key, **condition} if key else {}
        params = {"workspace_id": self.workspace, **query}
        reply = self.http.request(method, f"/v1/{path}", json=body, headers=headers, params=params)
        return json.loads(reply.raise_for_status().content or "null")

    def create_thread(self, ownership="workspace"):
        body = {"ownership": ownership, "workspace_id": self.workspace, "title": "New chat"}
        return self.call("POST", "threads", body)["thread"]["id"]

    def titles(self):
        return {
            one["id"]: one["title"] for one in self.call("GET", "threads", limit=200)["threads"]
        }

    def rows(self, thread_id):
        return self.call("GET", f"threads/{thread_id}/messages", limit=200, order="asc")["messages"]

    def load(self, thread_id):
        return [from_memorylayer_message(row) for row in self.rows(thread_id)]

    def save(self, thread_id, messages):
        held = {message.id for message in self.load(thread_id)}
        rows = to_memorylayer_payloads([one for one in messages if one.id not in held])
        body = {"messages": rows, "ownership": "workspace", "workspace_id": self.workspace}
        self.call("POST", f"threads/{thread_id}/messages", body)

    def clear(self, thread_id):
        for row in self.rows(thread_id):
            self.call("DELETE", f"threads/{thread_id}/messages/{row['id']}")

    def skills(self):
        found = self.call("GET", "skills", enabled="true", include_addenda="true")["skills"]
        return {
            one["name"]: (
                one["body"],
                tuple(dict.fromkeys(re.findall(r"[^,\s]+", one["allowed_tools"] or ""))),
            )
            for one in found
        }

    def commands(self):
        found = self.call("GET", "mcp-servers", enabled="true", transport="stdio")["mcp_servers"]
        return {one["name"]: (one["command"], *one["args"]) for one in found}

    def notes(self):
        found = [
            one for one in self.call("GET", "prompt-notes", limit=100)["notes"] if one["enabled"]
        ]
        assert all(one["schema_version"] == 1 and one["content"].strip() for one in found)
        return {one["key"]: one["content"] for one in found}

    def specifications(self):
        found = self.call("GET", "agent-specifications", limit=100)["specifications"]
        found = [one for one in found if one["enabled"]]
        assert all(one["schema_version"] == 1 for one in found)
        assert all(len(one["instructions"].encode()) <= 64 * 1024 for one in found)
        return {one["key"]: one["instructions"] for one in found}

    def recall(self, query):
        body = {"query": query, "limit": 10, "workspace_id": self.workspace}
        found = self.call("POST", "memories/recall", body)["memories"]
        return [
            (one["content"], one["subtype"]) for one in found if one["workspace_id"] != "_global"
        ]

    def apply(self, operation_id, edit):
        """Returns the edit with its result filled in, and whether it was a replay."""
        kind, action = edit["resource_kind"], edit["action"]
        route, envelope, key_field, fields = KINDS[kind]
        content, known = edit.get("content") or {}, set(fields.split())
        if action == "create":
            known = (known | {"metadata"}) - ({"enabled"} if kind == "skill" else set())
        assert content.keys() <= known, "Go's decoder refuses an unknown field"
        body = ALWAYS_SENT.get((kind, action), {}) | content

        def snapshot(raw):
            return {
                "resource_id": raw["id"],
                "resource_key": raw[key_field],
                "etag": raw["etag"],
                "schema_version": raw.get("schema_version", 1),
                "content": {name: raw[name] for name in fields.split()},
                "metadata": raw["metadata"],
                "deleted": raw["deleted_at"] is not None,
            }

        if action == "create":
            body |= {key_field: edit["resource_key"], "workspace_id": self.workspace}
            before, reply = None, self.call("POST", route, body, key=operation_id)
        else:
            path = f"{route}/{edit['resource_id']}"
            states = [one[envelope] for one in self.call("GET", f"{path}/revisions")["revisions"]]
            before = next(snapshot(raw) for raw in states if raw["etag"] == edit["expected_etag"])
            suffix = {"memory": "/semantic", "skill": "/manifest"}.get(kind, "")
            request = {
                "replace": ("PUT", path + suffix, body),
                "delete": ("POST", f"{path}/delete") if suffix else ("DELETE", path),
                "restore": ("POST", f"{path}/restore"),
            }[action]
            reply = self.call(*request, key=operation_id, etag=edit["expected_etag"])
        result = {"before": before, "after": snapshot(reply[envelope]), "applied": True}
        return edit | result, reply["replayed"]

    def append(self, operation_id, record):
        body = check_record(record) | {"workspace_id": self.workspace}
        return self.call("POST", "refinement-records", body, key=operation_id)

    def records(self):
        found = self.call("GET", "refinement-records", limit=20)["records"]
        assert all(one["revision"] == 1 and one["workspace_id"] == self.workspace for one in found)
        return [check_record(one) for one in found]

    def publish(self, view, observer_id, observation):
        views = f"workspaces/{self.workspace}/views"
        if self.http.get(f"/v1/workspaces/{self.workspace}").status_code == 404:
            body = {"id": self.workspace, "name": self.workspace}
            self.call("POST", "workspaces", body, workspace_id="")
        path = f"{views}/{view['view_id']}"
        if self.http.get(f"/v1/{path}").status_code == 404:
            self.call(
                "POST", views, view | {"metadata": {}, "schema_version": 1}, key="view-create"
            )
        path += f"/observations/{observer_id}"
        etag = self.http.get(f"/v1/{path}").json().get("observation", {}).get("etag")
        key = f"observation:{observation['generation']}:{observation['sequence']}"
        self.call("PUT", path, observation | {"schema_version": 1}, key=key, etag=etag)

    def accepts(self, binding):
        path = f"workspaces/{binding.workspace_id}/views/{binding.view_id}"
        assert self.call("GET", path)["view"]["view_id"] == binding.view_id
        seen = self.call("GET", f"{path}/observations/{binding.tool_host_id}")["observation"]
        names = ("tool_host_id", "execution_site", "root_ref")
        return (
            all(seen[name] == getattr(binding, name) for name in names)
            and datetime.fromisoformat(seen["expires_at"]) > datetime.now(UTC)
            and binding.revision in (None, seen["vcs"]["head_revision"])
        )
