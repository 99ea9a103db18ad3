//! Files that Tallow is killed in the middle of writing.
