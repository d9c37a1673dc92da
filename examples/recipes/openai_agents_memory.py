"""Gives an OpenAI Agents SDK agent a turn's `Recaller.context` and `Recaller.tools`."""

import agents


def openai_agent(model, memories, tools):
    tools = [agents.function_tool(one) for one in tools]
    return agents.Agent("helper", model=model, instructions=f"Be brief. {memories}", tools=tools)
