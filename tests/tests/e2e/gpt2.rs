//! GPT-2, and `tallow run` on plain text.
