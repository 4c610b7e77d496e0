"""Resumable batch runs over many images, with their tables and report."""
