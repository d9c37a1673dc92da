CREATE TABLE workspaces (
    id text PRIMARY KEY,
    tenant_id text NOT NULL,
    name text NOT NULL,
    settings jsonb NOT NULL,
    tags jsonb NOT NULL,
    created_at timestamptz NOT NULL,
    updated_at timestamptz NOT NULL
);

CREATE TABLE threads (
    row_id bigserial PRIMARY KEY,
    id text NOT NULL,
    workspace_id text NOT NULL REFERENCES workspaces,
    tenant_id text NOT NULL,
    user_id text,
    context_id text,
    observer_id text,
    subject_id text,
    title text,
    metadata jsonb NOT NULL,
    message_count integer NOT NULL,
    last_decomposed_at timestamptz,
    last_decomposed_index integer NOT NULL,
    expires_at timestamptz,
    hidden_at timestamptz,
    idle_action text,
    scope text,
    ownership text,
    parent_thread text,
    created_at timestamptz NOT NULL,
    updated_at timestamptz NOT NULL
);
CREATE UNIQUE INDEX ON threads (workspace_id, coalesce(user_id, ''), id);

-- As in the edition, no index covers the thread, and no constraint covers message_index.
CREATE TABLE messages (
    id text PRIMARY KEY,
    thread bigint NOT NULL REFERENCES threads ON DELETE CASCADE,
    message_index integer NOT NULL,
    role text NOT NULL,
    content jsonb NOT NULL,
    metadata jsonb NOT NULL,
    created_at timestamptz NOT NULL
);

CREATE TABLE request_counts (
    key text PRIMARY KEY,
    since timestamptz NOT NULL,
    requests integer NOT NULL
);
