"""Notices and rescue, measured on small real models."""
