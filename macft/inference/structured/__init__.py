"""Structured output: grammars for JSON answers and tool calls, and the token masks that hold a completion to them."""
