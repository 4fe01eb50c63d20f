"""Adapters that run an artefact's network."""
