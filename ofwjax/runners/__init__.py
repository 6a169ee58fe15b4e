"""Runners: a horizon, a grid of horizons or an endless stream, each as a `lax.scan` of rounds."""
