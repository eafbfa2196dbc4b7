"""Seeded random models, and all else that `demo` and `bench` need."""
