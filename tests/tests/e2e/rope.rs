//! Each kind of RoPE in each kind of attention, against transformers.
