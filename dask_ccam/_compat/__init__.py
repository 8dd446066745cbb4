"""Every private name of Dask's that the library uses, and every patch."""
