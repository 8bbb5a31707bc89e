"""Finishing a stream whose upstream broke off."""
