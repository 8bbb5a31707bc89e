"""Makes the small real models that `provision` keeps, from their publishers' weights."""
