//! Holds this build to what each release promised.
