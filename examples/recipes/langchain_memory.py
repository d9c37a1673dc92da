"""Gives a LangChain agent a turn's `Recaller.context` and `Recaller.tools`."""

from langchain.agents import create_agent


def langchain_agent(model, memories, tools, **options):
    return create_agent(model, tools, system_prompt=f"Be brief. {memories}", **options)
