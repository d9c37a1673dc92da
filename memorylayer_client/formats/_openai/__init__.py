"""OpenAI Chat Completions, and the many hosts that copy it."""

NAME = "openai"
