"""Finds a preset's scales and codes outside Brevitas, a layer at a time, and hands them to it."""
