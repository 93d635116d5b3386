"""What the stored bytes mean. docs/format.md is the specification."""
