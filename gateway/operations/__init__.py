"""What can be asked. A `Call` of the kind `x` is served by `OPERATION` in the file `x.py`."""
