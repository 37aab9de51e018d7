"""Model servers for development: one app in vLLM's shape, over a stub or a transformers model."""
