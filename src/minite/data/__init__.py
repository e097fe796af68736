"""Prompts: from files, through the chat template, to token ids."""
