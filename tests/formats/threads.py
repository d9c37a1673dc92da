"""Provider messages as their SDKs give them, and a strategy for threads that any writer left."""

from hypothesis import strategies as st

from memorylayer_client import (
    ApprovalRequestPart,
    ChatMessage,
    CitationPart,
    ControlPart,
    DynamicPart,
    FeedbackPart,
    FilePart,
    ImagePart,
    ReasoningPart,
    TextPart,
    TodoPart,
    ToolCallPart,
    ToolFailure,
    ToolResultPart,
    UnknownPart,
)
from memorylayer_client.formats import from_anthropic, from_openai, from_responses, from_ui_messages

PNG, PDF = "iVBORw0KGgo=", "JVBERi0xLjQ="
PNG_URL, PDF_URL = f"data:image/png;base64,{PNG}", f"data:application/pdf;base64,{PDF}"


def function(call_id, arguments, **rest):
    called = {"name": "look", "arguments": arguments}
    return {"id": call_id, "type": "function", "function": called, **rest}


OPENAI = [
    {"role": "developer", "content": "Be brief."},
    {
        "role": "user",
        "name": "ann",
        "content": [
            {"type": "text", "text": "Что это?"},
            {"type": "image_url", "image_url": {"url": PNG_URL, "detail": "low"}},
            {"type": "image_url", "image_url": {"url": "https://example.com/a"}},
            {"type": "file", "file": {"file_data": PDF_URL, "filename": "a.pdf"}},
            {"type": "file", "file": {"file_id": "file-1"}},
            {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "mp3"}},
        ],
    },
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Look first.",
        "tool_calls": [
            function("a", '{"q":"é"}', extra_content={"google": {"thought_signature": "sig"}}),
            function("b", '{"q": 1, "r": 2}'),
            function("functions.look:2", '{\n "q": 1.50}'),
            function("d", "{}"),
            {"id": "e", "type": "custom", "custom": {"name": "run", "input": "ls -l"}},
        ],
    },
    *[
        {"role": "tool", "tool_call_id": call_id, "content": text}
        for call_id, text in zip(
            ["a", "b", "functions.look:2", "d", "e"], [*"1234", ""], strict=True
        )
    ],
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "I cannot say."}]},
]

RESPONSES = [
    {"role": "developer", "content": "Be brief."},
    {
        "role": "user",
        "content": [
            {"type": "input_text", "text": "Look"},
            {"type": "input_image", "image_url": PNG_URL, "detail": "high"},
            {"type": "input_image", "file_id": "file-1", "detail": "auto"},
            {"type": "input_file", "file_data": PDF_URL, "filename": "a.pdf"},
            {"type": "input_file", "file_url": "https://example.com/a.pdf"},
        ],
    },
    {
        "type": "reasoning",
        "id": "rs_1",
        "encrypted_content": "gAAA",
        "summary": [{"type": "summary_text", "text": text} for text in ("One\n\nTwo", "Three")],
    },
    {
        "type": "web_search_call",
        "id": "ws_1",
        "status": "completed",
        "action": {"type": "search", "query": "q"},
    },
    {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "look", "arguments": "{ }"},
    {"type": "custom_tool_call", "call_id": "b", "name": "run", "input": "ls"},
    {"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}},
    {
        "type": "function_call_output",
        "call_id": "a",
        "output": [
            {"type": "input_text", "text": "A chart"},
            {"type": "input_image", "image_url": PNG_URL, "detail": "auto"},
        ],
    },
    {"type": "custom_tool_call_output", "call_id": "b", "output": "a.txt"},
    {
        "type": "shell_call_output",
        "call_id": "c",
        "output": [{"stdout": "a", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}],
    },
    {
        "type": "message",
        "id": "msg_1",
        "role": "assistant",
        "status": "completed",
        "phase": "final_answer",
        "content": [
            {
                "type": "output_text",
                "text": "A chart.",
                "annotations": [{"type": "file_path", "file_id": "file-2", "index": 0}],
            },
            {"type": "refusal", "refusal": "No more."},
        ],
    },
]

LOCAL_SHELL = {
    "type": "local_shell_call",
    "id": "lsh_1",
    "call_id": "a",
    "status": "completed",
    "action": {"type": "exec", "command": ["ls"], "env": {}},
}
TOOL_SEARCH = {
    "type": "tool_search_call",
    "id": "tsc_1",
    "call_id": "a",
    "execution": "client",
    "arguments": {"query": "refunds"},
}

_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {
            "role": "user",
            "content": [
                _IMAGE,
                {"type": "image", "source": {"type": "file", "file_id": "file_1"}},
                {"type": "document", "source": {"type": "url", "url": "https://example.com/a"}},
                {
                    "type": "document",
                    "title": "Notes",
                    "source": {"type": "text", "media_type": "text/plain", "data": "Привет"},
                    "citations": {"enabled": True},
                },
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look first.", "signature": "sig"},
                {"type": "redacted_thinking", "data": "secret"},
                {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}},
                {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
                {"type": "tool_use", "id": "a", "name": "look", "input": {"q": None}},
                {"type": "tool_use", "id": "b", "name": "look", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "a",
                    "content": [{"type": "text", "text": "A chart"}, _IMAGE],
                },
                {"type": "tool_result", "tool_use_id": "b", "content": "No", "is_error": True},
                {"type": "text", "text": "Go on"},
            ],
        },
        {"role": "assistant", "content": "A chart."},
    ],
}


def tool_part(call_id, state, **fields):
    return {"type": "tool-look", "toolCallId": call_id, "state": state, "input": {"q": 1}} | fields


UI = [
    {
        "id": "u1",
        "role": "user",
        "metadata": {"sentAt": 5},
        "parts": [
            {"type": "text", "text": "Look"},
            {"type": "file", "mediaType": "image/png", "url": PNG_URL, "filename": "a.png"},
            {"type": "file", "mediaType": "application/pdf", "url": PDF_URL, "filename": "a.pdf"},
        ],
    },
    {
        "id": "a1",
        "role": "assistant",
        "metadata": "draft",
        "parts": [
            {"type": "step-start"},
            {"type": "reasoning", "text": "Hm", "providerMetadata": {"openai": {"itemId": "r"}}},
            tool_part("a", "output-available", output={"rows": [1]}, title="Looking"),
            tool_part("b", "output-error", errorText="No", input="not an object"),
            tool_part(
                "c", "output-denied", approval={"id": "p", "approved": False, "reason": "No"}
            ),
            tool_part("d", "output-available", output=None, type="dynamic-tool", toolName="x"),
            {"type": "step-start"},
            {"type": "source-url", "sourceId": "s", "url": "https://example.com"},
            {"type": "source-document", "sourceId": "t", "mediaType": "text/plain", "title": "T"},
            {"type": "data-weather", "id": "w", "data": {"sky": "clear"}},
            {"type": "text", "text": "Clear.", "state": "done"},
            tool_part("e", "approval-requested", approval={"id": "q"}),
            tool_part("f", "approval-responded", approval={"id": "r", "approved": True}),
            {"type": "tool-look", "toolCallId": "g", "state": "input-streaming"},
        ],
    },
]

_converted = [
    *from_openai(OPENAI),
    *from_responses(RESPONSES),
    *from_anthropic(ANTHROPIC),
    *from_ui_messages(UI),
    *from_openai([{"role": "assistant", "tool_calls": [function("d", '{"q": "cut sho')]}]),
    *from_responses([RESPONSES[2]]),
    *from_responses([RESPONSES[2], {"type": "computer_call", "id": "cu_1", "call_id": "a"}]),
    *from_responses([LOCAL_SHELL]),
    *from_responses([TOOL_SEARCH]),
    *from_anthropic([{"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]),
    *from_anthropic([{"role": "system", "output_config": {"effort": "low"}}]),
]
_call_ids = st.sampled_from(["a", "b", "c", "", "fs.read:1", "x" * 70])
_texts = st.sampled_from(["", " \n", "Hi", "Ends in a space "])
_parts = st.one_of(
    st.builds(TextPart, _texts),
    st.builds(ToolCallPart, id=_call_ids, name=st.sampled_from(["look", "fs.read", ""])),
    st.builds(
        ToolResultPart,
        call_id=_call_ids,
        output=st.sampled_from([None, "", "Done", 0, {"rows": [1]}]),
        is_error=st.booleans(),
        error=st.sampled_from([None, ToolFailure(message="Broke")]),
    ),
    st.sampled_from(
        [
            ImagePart(vfs_ref="vfs://a", alt_text="A cat"),
            ImagePart(data_uri="data:image/svg+xml,%3Csvg/%3E"),
            ImagePart(uri="s3://bucket/a.png", mime="image/png"),
            FilePart(uri="https://example.com/a.zip", file_name="a.zip"),
            FilePart(),
            ReasoningPart("Unsigned"),
            FeedbackPart(sentiment=1),
            ControlPart(kind="cancel"),
            CitationPart(title="A book"),
            DynamicPart(kind="jsx", payload="<b/>", interactive=True),
            TodoPart(),
            ApprovalRequestPart(id="p", tool="look", options=["once"]),
            UnknownPart("hologram", extra={"depth": 3}),
        ]
    ),
)
_drafts = st.one_of(
    st.tuples(
        st.sampled_from(["user", "assistant", "assistant", "tool", "system", "critic"]),
        st.lists(_parts, max_size=4),
        st.just({}),
    ),
    st.just(("system", [TextPart("So far: little.")], {"summary_through": "m0"})),
    st.sampled_from([(message.role, message.content, message.meta) for message in _converted]),
)
threads = st.lists(_drafts, max_size=10).map(
    lambda drafts: [
        ChatMessage(id=f"m{number}", role=role, content=parts, meta=meta)
        for number, (role, parts, meta) in enumerate(drafts)
    ]
)
