"""Turns records into the inputs of a Hugging Face model, for `tokenize` and for a write with a tokenizer."""
