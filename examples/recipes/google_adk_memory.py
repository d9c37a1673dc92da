"""Gives a Google ADK agent a turn's `Recaller.context` and `Recaller.tools`."""

from google.adk.agents import LlmAgent


def adk_agent(model, memories, tools):
    return LlmAgent(name="helper", model=model, instruction=f"Be brief. {memories}", tools=tools)
