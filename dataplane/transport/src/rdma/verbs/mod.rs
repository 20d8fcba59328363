//! The verbs, behind safe owners.
