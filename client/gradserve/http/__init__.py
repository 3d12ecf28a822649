"""Sends requests and reads replies. Nothing here is public."""
