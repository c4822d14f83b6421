"""Whole runs, made of stages."""
