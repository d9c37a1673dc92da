"""Gives a Claude Agent SDK session a turn's `Recaller.context` and `Recaller.tools`.

Without `"snapshot": False` the SDK stores a session's first system prompt, and uses it for every
later turn. Its tools take a dict and return one.
"""

import inspect

from claude_agent_sdk import ClaudeAgentOptions, create_sdk_mcp_server, tool


def claude_tool(function):
    schema = dict.fromkeys(inspect.signature(function).parameters, str)

    @tool(function.__name__, inspect.getdoc(function), schema)
    async def call(arguments):
        return {"content": [{"type": "text", "text": await function(**arguments)}]}

    return call


def claude_options(memories, tools, **options):
    server = create_sdk_mcp_server("memory", tools=[claude_tool(one) for one in tools])
    return ClaudeAgentOptions(
        system_prompt={"type": "custom", "prompt": f"Be brief. {memories}", "snapshot": False},
        mcp_servers={"memory": server},
        allowed_tools=["mcp__memory"],
        **options,
    )
