"""Parity: prove that an artefact gives its source's results."""
