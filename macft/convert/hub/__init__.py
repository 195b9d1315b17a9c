"""Uploading a run or an export to the Hugging Face Hub, with a model card."""
