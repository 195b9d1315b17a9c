"""Turns conversations into tokens through the model's chat template, and parses what the model writes back.

From a row to a `Conversation`:

- `from_rows` finds the conversation among a row's columns.
- `conversations` builds it, also from a transcript, with `messages` and `tools` for its parts.

The template:

- `template_choice` resolves `data.chat_template` to a `ChatTemplate`.
- `template` learns how that template behaves, by rendering the messages in `probes`.
- `sandbox` runs its Jinja within limits, and `reasoning` handles its `<think>` blocks.

From a conversation to tokens:

- `normalization` brings the messages to the form that the template needs.
- `turns` renders one answer with its prompt, and `rendering` does so for a whole conversation.
- `tokenization` turns those into token ids and a loss mask.

From generated text back to a message: `replies`, with `tool_call_parser`.
"""
