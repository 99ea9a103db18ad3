//! What each model of a catalog is loaded with, and what happens when its files or names change.
