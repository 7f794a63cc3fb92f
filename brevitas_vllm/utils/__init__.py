"""Small helpers that know nothing about models, and need only the standard library."""
