"""What `kt-moe chat` does: a conversation with a model, and the parts of its replies."""
