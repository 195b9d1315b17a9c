"""Files to rows, rows to conversations or labelled texts, chats to tokens, and tokens to batches."""
