"""Anthropic's Messages API."""

NAME = "anthropic"
THINKING = ("thinking", "redacted_thinking")
# The type of the opaque block that holds a system message's other keys, such as `clear_at`.
OPTIONS = "system_options"
