"""Ingestion, CMI, score files and bundles."""
