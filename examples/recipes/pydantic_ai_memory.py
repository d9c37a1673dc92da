"""Gives a Pydantic AI agent a turn's `Recaller.context` and `Recaller.tools`.

Pydantic AI stores `instructions` and system prompts with the conversation, where a forgotten memory
would stay. It does not store what `prepare_model_request` adds.
"""

from dataclasses import replace

import pydantic_ai
from pydantic_ai.capabilities import Hooks
from pydantic_ai.messages import InstructionPart


def pydantic_agent(model, memories, tools):
    def add_memories(ctx, request):
        given = request.model_request_parameters
        parts = [*(given.instruction_parts or []), InstructionPart(memories, dynamic=True)]
        return replace(request, model_request_parameters=replace(given, instruction_parts=parts))

    hooks = [Hooks(prepare_model_request=add_memories)] if memories else []
    return pydantic_ai.Agent(model, instructions="Be brief.", tools=tools, capabilities=hooks)
