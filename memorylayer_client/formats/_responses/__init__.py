"""The items of OpenAI's Responses API."""

NAME = "responses"
SCREENSHOT = "computer_screenshot"

# The calls that the caller runs, each with the type of the item that answers it.
TEXT_CALLS = {
    "function_call": "function_call_output",
    "custom_tool_call": "custom_tool_call_output",
}
BUILT_IN_CALLS = {
    "computer_call": "computer_call_output",
    "shell_call": "shell_call_output",
    "local_shell_call": "local_shell_call_output",
    "apply_patch_call": "apply_patch_call_output",
    "tool_search_call": "tool_search_output",
}
CALLS = TEXT_CALLS | BUILT_IN_CALLS
